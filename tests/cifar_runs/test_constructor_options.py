"""Options reach a user's constructors, are checked against their parameters, and are part of a run's identity."""

import json
import shutil
from pathlib import Path

import pytest
from inline_worker import install_in_process_worker
from sweep_helpers import run_mixfeat, write_experiment_file, write_tiny_dataset
from user_files import create_train_function, get_untimed_log

import cifar_runs
from cifar_runs.common.errors import InputError
from cifar_runs.experiments import load_experiment
from cifar_runs.experiments.cells import get_effective_value
from cifar_runs.experiments.plan import Selection, plan_cells
from cifar_runs.protocol.settings import parse_stored_settings
from cifar_runs.sweep.records import read_sweep
from cifar_runs.training.options import resolve_settings
from cifar_runs.training.single_run import plan_run

pytestmark = pytest.mark.usefixtures("train")
both_frameworks = pytest.mark.parametrize("framework", ["torch", "chainer"])

SOURCES = {
    "torch": """
import torch
from torch import nn
from torch_port import Method

class Scale(nn.Module):
    def __init__(self, rate=0.5, repeats=2, sigma=0.1):
        super().__init__()
        self.rate, self.repeats, self.sigma = rate, repeats, sigma
    def forward(self, x): return x * (1 + self.rate * self.repeats * self.sigma)

class Net(nn.Module):
    def __init__(self, classes, width=4, activation=nn.functional.relu):
        super().__init__()
        self.conv, self.fc, self.activation = nn.Conv2d(3, width, 3), nn.Linear(width, classes), activation
    def forward(self, x): return self.fc(self.activation(self.conv(x)).mean((2, 3)))
""",
    "chainer": """
from chainer_ref import Method
import chainer
import chainer.functions as F
import chainer.links as L

class Scale(chainer.Link):
    def __init__(self, rate=0.5, repeats=2, sigma=0.1):
        super().__init__()
        self.rate, self.repeats, self.sigma = rate, repeats, sigma
    def __call__(self, x): return x * (1 + self.rate * self.repeats * self.sigma)

class Net(chainer.Chain):
    def __init__(self, classes, width=4, activation=F.relu):
        super().__init__()
        self.activation = activation
        with self.init_scope():
            self.conv, self.fc = L.Convolution2D(3, width, 3), L.Linear(width, classes)
    def __call__(self, x): return self.fc(F.mean(self.activation(self.conv(x)), (2, 3)))
""",
}
TYPED_SOURCE = """
from __future__ import annotations
import dataclasses, enum, functools, pathlib
from typing import TYPE_CHECKING, Literal
import torch
from torch import nn
from torch_port import Method
if TYPE_CHECKING:
    from nowhere import Missing

class Mode(enum.Enum):
    SOFT = "soft"
    HARD = "hard"

@dataclasses.dataclass
class Schedule:
    start: float = 0.0
    steps: int = 10

class Typed(nn.Identity):
    def __init__(
        self, rate=0.5, count=3, gain=1, flag=False, text="mean", sizes=(2, 2), anything=None,
        limit: float | None = 2.0, kind: Literal["none", "row"] = "row", mode=Mode.SOFT, unresolved: Missing = 0.25,
        schedule: Schedule = Schedule(), layer=nn.ReLU, path: pathlib.Path | None = None, mislabelled: int = 0.5,
        block: type[nn.Module] | None = None, *, drop_rate: float = 0,
    ):
        super().__init__()
        self.received = {name: value for name, value in locals().items() if name not in ("self", "__class__")}

class Base(nn.Identity):
    def __init__(self, rate=0.5):
        super().__init__()
        self.rate = rate

class Forwards(Base):
    def __init__(self, **kwargs):
        kwargs.setdefault("rate", 0.9)
        super().__init__(**kwargs)

class Swallows(nn.Identity):
    def __init__(self, **kwargs): super().__init__()

class Required(Base):
    def __init__(self, rate): super().__init__(rate)

class Mutates(nn.Identity):
    def __init__(self, sizes: list[int] | None = None):
        super().__init__()
        self.size = sizes.pop()

class Strong(Base):
    def __init__(self, strength, rate=0.5):
        super().__init__(rate)
        self.strength = strength

class Reads(Base):
    def __init__(self, path=None): super().__init__(float(open(path).read()) if path else 0)

PARTIAL = functools.partial(Base, rate=0.75)
AT_INPUT = Method("mine", sigma=0.2, on_input=Strong)
"""
EXPERIMENT = """
seeds = 1
[settings]
model = "resnet8"
dataset = "custom"
epochs = 1
batch_size = 8
"""


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for framework, source in SOURCES.items():
        Path(f"own_{framework}.py").write_text(source)
    Path("typed.py").write_text(TYPED_SOURCE)
    return create_train_function(tmp_path)


def get_options(framework):
    return {
        "framework": framework,
        "model": f"own_{framework}.py:Net",
        "method": f"own_{framework}.py:Scale",
        "model_options": {"width": 6, "activation": "tanh"},
        "method_options": {"rate": 0.25, "repeats": 3},
    }


def resolve_typed(options, name="Typed", **settings):
    return resolve_settings(model="resnet8", method=f"typed.py:{name}", method_options=options, **settings)


def build_layers(settings, class_name):
    from cifar_runs.backends.shared.networks import build_network
    from cifar_runs.backends.torch import adapter

    network = build_network(adapter, settings, 3, (8, 8), "cpu")
    return [layer for layer in network.modules() if type(layer).__name__ == class_name]


def plan_experiment(text, selection=None):
    return plan_cells(load_experiment(str(write_experiment_file(Path(), EXPERIMENT + text))), selection or Selection())


@both_frameworks
def test_options_reach_constructors_in_training_evaluation_and_loading(train, framework):
    run = train(**get_options(framework))
    source = SOURCES[framework].replace("rate=0.5, repeats=2", "rate=0.25, repeats=3")
    Path("edited.py").write_text(source.replace("width=4", "width=6").replace(".relu", ".tanh"))
    expected = train(framework=framework, model="edited.py:Net", method="edited.py:Scale")
    assert get_untimed_log(run) == get_untimed_log(expected)

    loaded = cifar_runs.load_run(run.path)
    assert loaded.settings == run.settings and loaded.settings.method_options == {"rate": 0.25, "repeats": 3}
    assert (loaded.model.conv.mixfeat.rate, loaded.model.activation.__name__) == (0.25, "tanh")
    assert json.loads(run_mixfeat("evaluate", run.path, "--json").stdout)["test_loss"] == run.log[-1]["test_loss"]


@both_frameworks
def test_interrupted_run_with_options_resumes_exactly(train, framework, tmp_path):
    options = get_options(framework)
    expected = train(**options, out="unbroken")
    settings = {name: value for name, value in options.items() if name != "framework"}
    settings |= {"dataset": "custom", "epochs": 2, "batch_size": 8}
    planned = plan_run(framework, "cpu", write_tiny_dataset(tmp_path), Path("stopped"), print, **settings)

    def raise_interrupt(step, total):
        if step == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        planned.train(on_step=raise_interrupt)
    with pytest.raises(InputError, match=r"method-options is \{'rate': 0.25, 'repeats': 3\} in the stored run"):
        train(**options | {"method_options": {"rate": 0.3}}, out="stopped")
    assert get_untimed_log(train(**options, out="stopped")) == get_untimed_log(expected)


def test_command_line_and_python_name_the_same_run(train, tmp_path):
    arguments = (
        "train --model own_torch.py:Net --method own_torch.py:Scale --dataset custom --epochs 2 --batch-size 8 "
        "--device cpu --method-option repeats=3.0 --method-option rate=.25 --model-option activation=tanh "
        "--model-option width=6"
    )
    assert run_mixfeat(*arguments.split(), "--data", write_tiny_dataset(tmp_path)).exit_code == 0
    assert [train(**get_options("torch")).path] == list(Path("runs/torch").iterdir())


@pytest.mark.parametrize(
    ("text", "value", "expected"),
    [
        ("rate=1", 1, 1.0),
        ("rate = 2.5e-1", 0.25, 0.25),
        ("count=1e2", 100.0, 100),
        ("count=08", 8, 8),
        ("gain=0.5", 0.5, 0.5),
        ("gain=2.0", 2, 2),
        ("flag=TRUE", True, True),
        ("text=1.50", "1.50", "1.50"),
        ("text=none", "none", "none"),
        ("text='a b'", "a b", "a b"),
        ("text=a=b#c", "a=b#c", "a=b#c"),
        ("sizes=3,4", [3, 4], (3, 4)),
        ("sizes=[3.0, 4]", (3, 4), (3, 4)),
        ("anything={'b': true, 'a': [x]}", {"a": ["x"], "b": True}, {"a": ["x"], "b": True}),
        ("limit=None", "none", None),
        ("limit=none", None, None),
        ("kind=none", "none", "none"),
        ("unresolved=2", 2, 2.0),
        ("mislabelled=0.75", 0.75, 0.75),
        ("path=a/b", Path("a/b"), Path("a/b")),
        ("drop-rate=1", 1, 1.0),
    ],
)
def test_value_has_parameter_type_and_one_identity(text, value, expected):
    name = text.partition("=")[0].strip().replace("-", "_")
    settings = resolve_typed([text])
    assert settings.name == resolve_typed({name: value}).name != resolve_typed({}).name
    assert parse_stored_settings(json.loads(json.dumps(settings.stored))) == settings
    assert repr(build_layers(settings, "Typed")[0].received[name]) == repr(expected)


def test_enums_dataclasses_and_classes_are_constructed():
    settings = resolve_typed(["mode=hard", "schedule={steps: 5}", "layer=GELU", "block=Base"])
    received = build_layers(settings, "Typed")[0].received
    assert (received["mode"].name, vars(received["schedule"])) == ("HARD", {"start": 0.0, "steps": 5})
    assert (received["layer"].__name__, received["block"].__name__) == ("GELU", "Base")


def test_defaults_and_order_do_not_change_identity():
    defaults = (
        "rate=.50 count=3.0 gain=1.0 flag=false text=mean sizes=2,2 anything=none limit=2 kind=row mode=soft "
        "schedule={} layer=ReLU path=none block=none drop_rate=-0.0"
    )
    settings = resolve_typed(defaults.split())
    assert settings.name == resolve_typed(None).name and "method_options" not in settings.identity
    assert settings.get_arguments("method_options")["sizes"] == [2, 2]
    assert resolve_typed(["rate=1", "count=4"]).name == resolve_typed(["count=4", "rate=1"]).name
    assert resolve_typed({"anything": 1}) != resolve_typed({"anything": True})
    assert not resolve_typed({"rate": 0.75}, "PARTIAL").method_options


def test_default_from_the_environment_is_not_stored(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "abc123")
    Path("secret.py").write_text(
        "import os, torch\ndef create(token=os.environ['SERVICE_TOKEN'], path=__file__, mode='row'):\n"
        "    return torch.nn.Identity()"
    )
    assert resolve_settings(method="secret.py:create").stored["method_defaults"] == {"mode": "row"}


def test_sigma_as_option_is_the_setting():
    for method in ("mixfeat", "own_torch.py:Scale"):
        assert resolve_settings(method=method, method_options=["sigma=0.3"]) == resolve_settings(
            method=method, sigma=0.3
        )
    with pytest.raises(InputError, match="sigma is given twice"):
        resolve_settings(sigma=0.1, method_options={"sigma": 0.3})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--method-option rat=1", "has no option 'rat'. Did you mean 'rate'?"),
        ("--method-option rate=fast", "rate of typed.py:Typed must be a number; got 'fast'"),
        ("--method-option rate=0,5", "must be a number"),
        ("--method-option rate=true", "must be a number"),
        ("--method-option rate=nan", "must be a number"),
        ("--method-option anything=inf", "must be a JSON value"),
        ("--method-option count=2.5", "must be a whole number; got 2.5. That is the type of its default, 3"),
        ("--method-option flag=1", "must be true or false"),
        ("--method-option sizes=2", "tuple[int, ...]; got 2. In a [[grid]], a list is swept"),
        ("--method-option kind=column", "Literal['none', 'row']"),
        ("--method-option mode=firm", "one of 'soft', 'hard'"),
        ("--method-option schedule={step:1}", "Schedule"),
        ("--method-option layer=os.system", "of a class or function in its file or in torch.nn"),
        ("--method-option rate", "takes NAME=VALUE"),
        ("--method-option drop-rate=1 --method-option drop_rate=2", "given twice"),
        ("--method typed.py:Required", "no default for its option rate"),
        ("--method typed.py:Swallows --method-option rate=1", "raises an error for unknown names"),
        ("--method typed.py:Forwards --method-option rat=1", "has no option 'rat'"),
        ("--method typed.py:Forwards --method-option rate=x", "must be a number"),
        ("--method typed.py:AT_INPUT --method-option strength=1", "the run supplies that argument"),
        ("--method mixfeat --method-option rate=1", "The method mixfeat has no option 'rate'"),
        ("--model-option width=8", "The model resnet20 has no option 'width'"),
        ("--model own_torch.py:Net --model-option classes=5", "the run supplies that argument"),
        ("--model own_torch.py:Net --model-option width=-2", "failed in the preflight"),
    ],
)
def test_invalid_option_is_refused_before_the_run_starts(tmp_path, arguments, message):
    common = "train --method typed.py:Typed --dataset custom --batch-size 8 --out run"
    result = run_mixfeat(*common.split(), "--data", write_tiny_dataset(tmp_path), *arguments.split())
    assert result.exit_code == 2 and message in result.stderr
    assert not Path("run").exists()


def test_forwarded_option_is_kept_even_at_the_base_class_default():
    assert build_layers(resolve_typed({"rate": 0.5}, "Forwards"), "Forwards")[0].rate == 0.5


def test_each_layer_gets_its_own_copy_of_a_list():
    assert {layer.size for layer in build_layers(resolve_typed({"sizes": [1, 2]}, "Mutates"), "Mutates")} == {2}


def test_options_reach_the_layers_of_a_method_object():
    (layer,) = build_layers(resolve_typed({"rate": 0.125}, "AT_INPUT", sigma=0.3), "Strong")
    assert (layer.strength, layer.rate) == (0.3, 0.125)


def test_file_that_an_option_names_is_hashed(train):
    options = {"method": "typed.py:Reads", "method_options": {"path": "rate.txt"}}
    Path("rate.txt").write_text("0.5")
    run = train(**options, epochs=1)
    Path("moved").mkdir()
    shutil.move("typed.py", "moved")
    assert cifar_runs.load_run(run.path, method="moved/typed.py:Reads").settings == run.settings
    Path("rate.txt").write_text("0.75")
    changed = resolve_settings(**options | {"method": "moved/typed.py:Reads"})
    assert changed.method_sha256 != run.settings.method_sha256


def test_grid_applies_each_option_only_where_it_exists():
    cells = plan_experiment("""
method_options.repeats = 3
[[grid]]
model = ["resnet8", "own_torch.py:Net"]
method = ["vanilla", "own_torch.py:Scale", "typed.py:Base"]
method_options.rate = [0.5, 1, 1.0]
model_options = { width = [4, 8] }
""")
    keys = "model_options.width", "method_options.rate", "method_options.repeats"
    assert sorted(tuple(get_effective_value(cell.settings, key) or 0 for key in keys) for cell in cells) == sorted(
        (width, *method) for width in (0, 4, 8) for method in ((0, 0), (0.5, 3), (1, 3), (0.5, 0), (1, 0))
    )


def test_grid_overrides_settings_and_command_line_overrides_both():
    text = """
method_options = { drop-rate = 0.5, sizes = [3, 3], count = 5 }
[[grid]]
method = ["mixfeat", "typed.py:Typed"]
method_options.drop_rate = [0.1, 0.2]
method_options.sizes = [[1, 2]]
"""
    expected = [{"count": 5, "drop_rate": rate, "sizes": [1, 2]} for rate in (0.1, 0.2)]
    assert [cell.settings.method_options for cell in plan_experiment(text)] == [{}, *expected]
    cells = plan_experiment(text, Selection(changes={"method_options": ["drop-rate=0.2"]}))
    assert [cell.settings.method_options for cell in cells] == [{}, expected[1]]
    with pytest.raises(InputError, match="None of its methods has the option 'drop'"):
        plan_experiment(text, Selection(changes={"method_options": ["drop=0.2"]}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "method_options.rat = [1]",
            "In grid 1 of tiny: None .* the option 'rat'. Did you mean 'rate'",
        ),
        ("model_options.width = 8", "None of its models has the option 'width'"),
        ("method_options.rate = ['0.5']", "must be a number"),
        ("method_options.rate = [2020-01-01]", "must be a number"),
        ("method_options.rate = []", "rate is an empty list"),
        ("method_options = 3", "method_options must be a table"),
        ("method_options = ['rate=3']", "method_options must be a table"),
        ("[settings.method_options]\nrat = 1", "In tiny: None of its methods has the option 'rat'"),
        ("[[panel]]\nx = 'method_options.rat'", "None of its methods has the option 'rat'"),
    ],
)
def test_invalid_experiment_option_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        plan_experiment(f'[[grid]]\nmethod = ["vanilla", "typed.py:Base"]\n{text}')


def test_sweep_trains_and_records_options(monkeypatch, tmp_path):
    install_in_process_worker(monkeypatch)
    text = '[[grid]]\nmethod = "own_torch.py:Scale"\nmethod_options.rate = [0.5, 2]'
    arguments = write_experiment_file(tmp_path, EXPERIMENT + text), "--data", write_tiny_dataset(tmp_path)
    assert run_mixfeat("reproduce", *arguments, "--device", "cpu", "--method-option", "repeats=4").exit_code == 0
    runs = [cifar_runs.load_run(path) for path in Path("results/runs/torch").iterdir()]
    layers = [next(layer for layer in run.model.modules() if hasattr(layer, "repeats")) for run in runs]
    assert sorted((layer.rate, layer.repeats) for layer in layers) == [(0.5, 4), (2, 4)]
    (record,) = Path("results/sweeps").glob("*.json")
    assert [get_effective_value(cell.settings, "method_options.rate") for cell in read_sweep(record).cells] == [0.5, 2]
