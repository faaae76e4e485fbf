"""A run with a user's code depends only on what is hashed, applies its method, and is restored by its checkpoint."""

import copy
import os
import pickle
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from inline_worker import install_in_process_worker
from safetensors.numpy import save_file
from sweep_helpers import run_mixfeat, write_experiment_file
from user_files import CHAINER_SOURCE, TORCH_SOURCE, create_train_function, get_untimed_log

import cifar_runs
from cifar_runs.common.errors import InputError
from cifar_runs.data import load_dataset
from cifar_runs.training.evaluation import evaluate_run
from cifar_runs.training.options import resolve_settings

pytestmark = pytest.mark.usefixtures("train")
both_frameworks = pytest.mark.parametrize("framework", ["torch", "chainer"])

# The same names in both frameworks, so that one source serves both.
PRELUDES = {
    "torch": TORCH_SOURCE
    + """
Layer = nn.Module
def is_training(layer): return layer.training
def get_mean(x): return x.detach().mean((0, 2, 3), keepdim=True)
def add(x, y): return x + torch.as_tensor(y, dtype=x.dtype)
class Small(nn.Module):
    def __init__(self, width, outputs):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, width, 3), nn.Linear(width, outputs)
    def features(self, x): return self.conv(x)
    def forward(self, x): return self.fc(self.features(x).mean((2, 3)))
def add_conv(model): model.second = nn.Conv2d(4, 4, 1)
def convolve(x, conv): return nn.functional.conv2d(x, conv.weight)
""",
    "chainer": CHAINER_SOURCE
    + """
class Layer(chainer.Link):
    def __call__(self, x): return self.forward(x)
def is_training(layer): return chainer.config.train
def get_mean(x): return x.array.mean((0, 2, 3), keepdims=True)
def add(x, y): return x + np.broadcast_to(np.asarray(y, x.dtype), x.shape)
class Small(chainer.Chain):
    def __init__(self, width, outputs):
        super().__init__()
        with self.init_scope():
            self.conv, self.fc = L.Convolution2D(3, width, 3), L.Linear(width, outputs)
    def features(self, x): return self.conv(x)
    def __call__(self, x): return self.fc(F.mean(self.features(x), (2, 3)))
def add_conv(model):
    with model.init_scope():
        model.second = L.Convolution2D(4, 4, 1)
def convolve(x, conv): return F.convolution_2d(x, conv.W)
""",
}


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return create_train_function(tmp_path)


def write_file(name, source):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(source)
    return name


def write_code(source, framework="torch", name="mine.py"):
    return write_file(name, PRELUDES[framework] + textwrap.dedent(source))


def get_width(run):
    return run.model.conv.out_channels


def get_test_images():
    return load_dataset("custom", Path("tiny0.npz")).test_images


# The result depends only on what the identity hashes.


@both_frameworks
def test_module_level_model_is_new_in_each_run(train, framework):
    model = write_code("shared = Small(4, 3)\ndef make(classes): return shared", framework) + ":make"
    first, other_seed, repeated = (
        train(framework=framework, model=model, seed=seed, out=f"run{index}") for index, seed in enumerate((0, 1, 0))
    )
    assert get_untimed_log(first) == get_untimed_log(repeated) != get_untimed_log(other_seed)


def test_sweep_gives_a_seed_the_result_of_a_single_run(train, tmp_path, monkeypatch):
    install_in_process_worker(monkeypatch)
    model = write_code("shared = Small(4, 3)\ndef make(classes): return shared") + ":make"
    text = f'seeds = 2\n[[grid]]\nmodel = "{model}"\ndataset = "custom"\nepochs = 2\nbatch_size = 8\n'
    result = run_mixfeat("reproduce", write_experiment_file(tmp_path, text), "--data", "tiny0.npz")
    assert result.exit_code == 0, result.output
    (path,) = Path("results").rglob("*-seed1-*")
    assert get_untimed_log(cifar_runs.load_run(path)) == get_untimed_log(train(model=model, seed=1))


def test_import_in_function_uses_own_directory(train):
    source = """
    class Scaled(Small):
        def __init__(self, classes):
            from config import WIDTH
            super().__init__(WIDTH, classes)
        def features(self, x):
            from config import WIDTH
            assert WIDTH == self.conv.out_channels
            return self.conv(x)
    class Checking(Layer):
        def forward(self, x):
            import config
            assert config.WIDTH == 6
            return x
    """
    for directory, width in (("a", 4), ("b", 6)):
        write_file(f"{directory}/config.py", f"WIDTH = {width}")
        write_code(source, name=f"{directory}/net.py")
    runs = [train(model=f"{directory}/net.py:Scaled", method="b/net.py:Checking", epochs=1) for directory in "aba"]
    assert list(map(get_width, runs)) == [4, 6, 4]
    assert all(run.model(run.preprocess(get_test_images())).shape[1] == 3 for run in runs)


ADD_LIBRARY = "import sys, os; sys.path.insert(0, os.path.abspath('lib'))"
DEPENDENCIES = {
    "sys.path": ("lib/size.py", f"{ADD_LIBRARY}\nfrom size import WIDTH", ""),
    "sys.path in a function": ("lib/size.py", "", f"{ADD_LIBRARY}; from size import WIDTH"),
    "PYTHONPATH": ("on_path/sizes/small.py", "from sizes.small import WIDTH", ""),
    "import_module": ("src/size.py", "import importlib", "WIDTH = importlib.import_module('si' + 'ze').WIDTH"),
    "spec_from_file_location": (
        "lib/size.py",
        "import importlib.util as u, os\nspec = u.spec_from_file_location('any', os.path.abspath('lib/size.py'))",
        "spec.loader.exec_module(size := u.module_from_spec(spec)); WIDTH = size.WIDTH",
    ),
    "data file": ("src/size.txt", "", "WIDTH = int(open(__file__[:-6] + 'size.txt').read()[-1])"),
    "exec": ("src/size.py", "exec(open(__file__[:-6] + 'size.py').read())", ""),
}


def write_dependent_model(kind):
    dependency, top_level, in_function = DEPENDENCIES[kind]
    write_file(dependency, "WIDTH = 4")
    write_code(
        f"{top_level}\ndef make(classes):\n    {in_function}\n    return Small(WIDTH, classes)", name="src/net.py"
    )
    return dependency, "src/net.py:make"


@pytest.mark.parametrize("kind", DEPENDENCIES)
def test_edited_dependency_changes_identity(train, monkeypatch, kind):
    dependency, model = write_dependent_model(kind)
    monkeypatch.syspath_prepend("on_path")
    first = train(model=model, epochs=1)
    assert get_width(cifar_runs.load_run(first.path)) == 4
    write_file(dependency, "WIDTH = 6")
    with pytest.raises(InputError, match=r"edited|has changed"):
        evaluate_run(first.path)
    with pytest.raises(InputError, match="holds another run"):
        train(model=model, epochs=1, out=first.path)
    second = train(model=model, epochs=1)
    assert get_width(second) == 6 and second.path != first.path


@pytest.mark.parametrize("kind", ["sys.path", "sys.path in a function", "PYTHONPATH", "import_module"])
def test_code_copy_and_worker_need_no_original_file(train, monkeypatch, kind):
    dependency, model = write_dependent_model(kind)
    monkeypatch.syspath_prepend("on_path")
    run = train(model=model, epochs=1)
    sent_to_worker = pickle.dumps(run.settings)
    write_file(dependency, "WIDTH = 6")
    shutil.rmtree("src")
    (copied_file,) = run.path.glob("code/*/net.py")
    assert evaluate_run(run.path, model=f"{copied_file}:make")["test_loss"] == run.log[-1]["test_loss"]
    assert pickle.loads(sent_to_worker).files.model.load_definition()(3).conv.out_channels == 4


def test_environment_variable_is_part_of_identity(train, monkeypatch):
    source = """
    import os
    os.environ.setdefault("SET_BY_THE_MODEL", "1"), os.getenv("SLURM_JOB_ID")
    def make(classes): return Small(int(os.getenv("MODEL_WIDTH", 4)), classes)
    """
    monkeypatch.setenv("SET_BY_THE_MODEL", "")  # so that it is removed after the test
    monkeypatch.delenv("SET_BY_THE_MODEL")
    model = write_code(source) + ":make"
    default_run = train(model=model, epochs=1)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert train(model=model, epochs=1).path == default_run.path
    monkeypatch.setenv("MODEL_WIDTH", "6")
    assert get_width(train(model=model, epochs=1)) == 6
    with pytest.raises(InputError, match="environment variable MODEL_WIDTH"):
        evaluate_run(default_run.path)


def test_safetensors_file_is_part_of_identity(train):
    source = (
        "from safetensors.torch import load_file\ndef make(classes): return Small(len(load_file('w.st')['w']), classes)"
    )
    widths = []
    for width in (4, 6):
        save_file({"w": np.zeros(width)}, "w.st")
        widths.append(get_width(train(model=write_code(source) + ":make", epochs=1)))
    assert widths == [4, 6]


def test_import_that_was_not_hashed_is_refused(train):
    write_file("head3.py", "WIDTH = 4")
    source = "def make(classes): return Small(__import__(f'head{classes}').WIDTH, classes)"
    with pytest.raises(InputError, match=r"head3\.py is imported, but is not among the files that were hashed"):
        train(model=write_code(source) + ":make")
    assert not Path("runs").exists()


def test_model_and_method_of_one_file_share_its_globals(train):
    source = """
    MODELS = []
    def make(width=4, n_classes=10):
        MODELS.append(Small(width, n_classes))
        return MODELS[0]
    class Dependent(Layer):
        def forward(self, x):
            return x * len(MODELS[0].conv.weight)
    """
    file = write_code(source)
    assert train(model=f"{file}:make", method=f"{file}:Dependent").epoch == 2


@pytest.mark.parametrize(
    ("framework", "patch"),
    [
        ("torch", "nn.functional.relu = lambda x, inplace=False: x.tanh()"),
        ("torch", "nn.Linear.forward = lambda self, x, forward=nn.Linear.forward: 2 * forward(self, x)"),
        ("chainer", "F.relu = F.tanh"),
    ],
)
def test_patched_framework_does_not_affect_other_runs(train, framework, patch):
    options = {"framework": framework, "epochs": 1, "precision": "fp64"}
    unpatched = write_code("", framework, "plain.py") + ":Net"
    expected = train(**options, model=unpatched, out="before")
    if "relu = lambda" in patch:
        patch += "\nNet.forward = lambda self, x: self.fc(nn.functional.relu(self.conv(x)).flatten(1))"
    relu = torch.nn.functional.relu
    patched = train(**options, model=write_code(patch, framework) + ":Net")
    assert get_untimed_log(patched) != get_untimed_log(expected)
    assert get_untimed_log(train(**options, model=unpatched, out="after")) == get_untimed_log(expected)
    assert torch.nn.functional.relu is relu


@both_frameworks
@pytest.mark.parametrize("expression", ["int.from_bytes(os.urandom(2)) / 2**16", "next(os.__dict__['counter'])"])
def test_irreproducible_code_is_refused(train, monkeypatch, framework, expression):
    monkeypatch.setattr(os, "counter", iter(range(10_000)), raising=False)
    source = f"import os\nclass Bad(Layer):\n    def forward(self, x): return add(x, {expression})"
    with pytest.raises(InputError, match="is not reproducible"):
        train(
            framework=framework,
            model=f"my_{framework}.py:Net",
            method=write_code(source, framework) + ":Bad",
            location=2,
        )
    assert not Path("runs").exists()


@both_frameworks
@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ("width=4, n_classes=10", "width, n_classes"),
        ("width=4, *, class_count", "width, class_count"),
        ("width=4", "width, 3"),
        ("", "4, 3"),
        ("n", "4, n"),
        ("outputs=10, width=4", "width, outputs"),
        ("pretrained=False, **options", "4 + pretrained, options['num_classes']"),
    ],
)
def test_class_count_goes_only_to_its_own_parameter(train, framework, parameters, arguments):
    model = write_code(f"def make({parameters}): return Small({arguments})", framework) + ":make"
    run = train(framework=framework, model=model, epochs=1)
    assert get_width(run) == get_width(cifar_runs.load_run(run.path)) == 4


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ("width", "width, 3", "first parameter .* sets the size of the model"),
        ("width, n_classes=10", "width, n_classes", "--model-option width=VALUE"),
        ("width=4, outputs=10", "width, outputs", "must return logits of shape"),
    ],
)
def test_model_without_usable_class_count_parameter_is_refused(train, parameters, arguments, message):
    with pytest.raises(InputError, match=message):
        train(model=write_code(f"def make({parameters}): return Small({arguments})") + ":make")


def test_method_strength_goes_to_parameter_of_its_name(train):
    source = """
    def make(p=0.5, sigma=0.1):
        assert p == 0.5
        return Noise(sigma)
    METHOD = Method("mine", sigma=0.2, on_input=make)
    """
    assert train(method=write_code(source) + ":METHOD", epochs=1).model.on_input.sigma == 0.2


# The method takes effect.


def write_two_conv_model(features, framework):
    source = f"""
    class Two(Small):
        def __init__(self, classes):
            super().__init__(4, classes)
            add_conv(self)
        def features(self, x):
            return {features}
    """
    return write_code(source, framework) + ":Two"


@both_frameworks
@pytest.mark.parametrize("method", ["mixfeat", "mn", "Noise"])
@pytest.mark.parametrize(
    ("features", "sites"),
    [("convolve(x, self.conv)", "conv, second"), ("convolve(self.conv(x), self.second)", "second")],
)
def test_bypassed_site_is_refused(train, framework, method, features, sites):
    method = f"my_{framework}.py:Noise" if method == "Noise" else method
    with pytest.raises(InputError, match=rf"would have no effect at .*: {sites}\."):
        train(framework=framework, model=write_two_conv_model(features, framework), method=method)
    assert not Path("runs").exists()


@pytest.mark.parametrize("features", ["self.second.forward(self.conv(x))", "self.second.eval()(self.conv(x))"])
def test_site_without_hooks_or_in_evaluation_mode_is_refused(train, features):
    with pytest.raises(InputError, match="would have no effect at 1 of its 2 sites"):
        train(model=write_two_conv_model(features, "torch"))


@both_frameworks
@pytest.mark.parametrize(
    "features", ["self.conv(x)", "self.second(self.conv(x)) if random.random() < 0.3 else self.conv(x)"]
)
def test_unused_or_randomly_skipped_layer_is_accepted(train, framework, features):
    options = {"framework": framework, "model": write_two_conv_model(features, framework), "epochs": 1}
    assert get_untimed_log(train(**options)) != get_untimed_log(train(**options, method="vanilla"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class Bad(torch_port.Mixup):\n    def forward(self, x): return x.flip(0)", "would train as plain mixup"),
        ("Bad = Method('mine', sigma=0.1)", "would train as vanilla"),
    ],
)
def test_method_whose_code_is_never_called_is_refused(train, source, message):
    with pytest.raises(InputError, match=message):
        train(method=write_code(source) + ":Bad")


# The checkpoint is the model.

# Top-level code, the constructor, the update in training, and the offset that the layer adds.
STATE_KINDS = {
    "tensor": ("", "self.mean = 0.0", "self.mean = 0.5 * self.mean + get_mean(x)", "self.mean"),
    "array in place": ("", "self.total = np.zeros(1)", "self.total += 0.1", "self.total[0]"),
    "large integer": ("", "self.state = 2**70", "self.state = self.state * 3 + 1", "self.state % 7"),
    "containers": (
        "import collections",
        "self.log = {'recent': collections.deque(maxlen=3), 'seen': set(), 'phase': 'a'}",
        "self.log['recent'].append([get_mean(x)]); "
        "self.log['seen'].add(len(self.log['seen'])); self.log['phase'] += 'a'",
        "sum(mean for mean, in self.log['recent']) + len(self.log['seen']) + len(self.log['phase'])",
    ),
    "helper object": (
        "class Meter:\n    __slots__ = ('count', '__dict__')\n"
        "    def __init__(self, count): self.count, self.owner = count, self",
        "self.meter = None",
        "self.meter = Meter(self.meter.owner.count + 1 if self.meter else 1)",
        "self.meter.count",
    ),
    "shared list": ("CALLS = []", "self.calls = CALLS", "self.calls.append(1)", "len(CALLS)"),
    "global": ("STEP = 0", "pass", "global STEP; STEP += 1", "STEP"),
    "class attribute": ("", "type(self).count = 0", "type(self).count += 1", "Stateful.count"),
    "closure": (
        "def make_counter():\n    n = 0\n    def count(step):\n"
        "        nonlocal n\n        n += step\n        return n\n    return count",
        "self.count = make_counter()",
        "self.count(1)",
        "self.count(0)",
    ),
    "module imported in a step": ("", "pass", "import counter; counter.STEP += 1", "__import__('counter').STEP"),
    "itertools.count": (
        "import itertools",
        "self.steps = itertools.count()",
        "self.step = next(self.steps)",
        "self.step",
    ),
    "generators": (
        "",
        "self.rngs = np.random.default_rng(), np.random.RandomState(1), random.Random()",
        "self.noise = sum(rng.random() for rng in self.rngs) + np.random.default_rng().random()",
        "self.noise",
    ),
    "unsaved value that is overwritten": (
        "",
        "pass",
        "self.f = lambda: 1; self.last = self.f() + random.random()",
        "self.last",
    ),
}
TORCH_STATE_KINDS = {
    "buffer created in a step": (
        "",
        "self.register_buffer('mean', None)",
        "self.mean = get_mean(x) + (0 if self.mean is None else self.mean / 2)",
        "self.mean",
    ),
    "bfloat16": ("", "self.sum = torch.zeros(1, dtype=torch.bfloat16)", "self.sum += 0.1", "self.sum"),
    "torch.Generator": ("", "self.rng = torch.Generator()", "self.u = torch.rand((), generator=self.rng)", "self.u"),
    "layer in a list": ("", "self.norms = [nn.BatchNorm2d(4)]", "self.norms[0](x)", "self.norms[0].running_mean.sum()"),
    "attribute of a stock layer": ("", "self.drop = nn.Dropout(0.0)", "self.drop.p += 0.01", "self.drop.p"),
    "frozen parameter": (
        "",
        "self.gain, self.steps = nn.Parameter(torch.ones(())), 0",
        "self.steps += 1; self.steps == 2 and self.gain.requires_grad_(False)",
        "self.gain",
    ),
}


def write_stateful_layer(top_level, constructor, update, offset, framework):
    write_file("counter.py", "STEP = 0")
    source = f"""{top_level}
class Stateful(Layer):
    def __init__(self):
        super().__init__()
        {constructor}
    def forward(self, x):
        if is_training(self):
            {update}
        return add(x, 0.1 * ({offset}))
def make(classes): return Small(4, classes)
"""
    file = write_code(source, framework)
    return {"framework": framework, "model": f"{file}:make", "method": f"{file}:Stateful"}


@pytest.mark.parametrize(
    ("framework", "kind"),
    [*(("chainer", kind) for kind in STATE_KINDS), *(("torch", kind) for kind in STATE_KINDS | TORCH_STATE_KINDS)],
)
def test_checkpoint_restores_state(train, monkeypatch, framework, kind):
    options = write_stateful_layer(*(STATE_KINDS | TORCH_STATE_KINDS)[kind], framework) | {"epochs": 2}
    uninterrupted = train(**options, out="whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("builtins.print", lambda *_: 1 / 0)
        train(**options, out="parts", quiet=False)
    assert get_untimed_log(train(**options, out="parts")) == get_untimed_log(uninterrupted)
    assert Path("parts/checkpoint.safetensors").read_bytes() == Path("whole/checkpoint.safetensors").read_bytes()
    expected_loss = uninterrupted.log[-1]["test_loss"]
    assert evaluate_run(uninterrupted.path)["test_loss"] == expected_loss
    data = load_dataset("custom", Path("tiny0.npz"))
    logits, labels = torch.tensor(uninterrupted(data.test_images)), torch.tensor(data.test_labels).long()
    assert torch.nn.functional.cross_entropy(logits, labels).item() == pytest.approx(expected_loss, rel=1e-5)


@both_frameworks
@pytest.mark.parametrize(
    ("constructor", "update", "offset", "message"),
    [
        ("self.steps = iter(range(999))", "self.step = next(self.steps)", "self.step", "does not restore"),
        ("pass", "self.f = lambda: 1", "self.f()", r"\.f is a function that was created during training"),
    ],
)
def test_state_that_cannot_be_saved_is_refused(train, framework, constructor, update, offset, message):
    with pytest.raises(InputError, match=message):
        train(**write_stateful_layer("", constructor, update, offset, framework))
    assert not Path("runs").exists()


def test_parameter_created_in_a_step_is_refused(train):
    with pytest.raises(InputError, match=r"does not fit a new model.*gain"):
        train(**write_stateful_layer("", "pass", "self.gain = nn.Parameter(torch.ones(()))", "self.gain", "torch"))


@pytest.mark.parametrize("options", [{"model": "my_torch.py:Net"}, {"method": "my_torch.py:Noise"}])
def test_returned_model_can_be_copied_and_pickled(train, options):
    run = train(**options, epochs=1)
    x = run.preprocess(get_test_images())
    for model in (copy.deepcopy(run.model), pickle.loads(pickle.dumps(run.model))):
        np.testing.assert_array_equal(model(x).detach(), run.model(x).detach())


def test_hash_does_not_depend_on_location():
    _, model = write_dependent_model("sys.path")
    shutil.copytree("src", "moved/deeper")
    assert resolve_settings(model=model).name == resolve_settings(model="moved/deeper/net.py:make").name
