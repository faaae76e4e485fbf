"""The unfused GPU step: its operator count, its inputs, and its capture on a fake of CUDA graphs."""

import dataclasses

import fake_cuda_graph
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_port
from cifar_runs.backends.torch.backend import Trainer
from cifar_runs.backends.torch.gathers import apply_gathers, build_gathers
from cifar_runs.backends.torch.kernel_selection import TORCH, TORCH_CONTIGUOUS
from cifar_runs.backends.torch.step_inputs import StepInputs
from cifar_runs.data import load_dataset
from cifar_runs.protocol.batches import Batches
from cifar_runs.training.options import resolve_settings


class OperatorCounter(TorchDispatchMode):
    """Counts the operators that launch a kernel: not views, allocations or dtype queries."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        launches_nothing = operator.name().startswith(("aten::empty", "aten::promote_types", "profiler::"))
        self.count += not (is_view or launches_nothing)
        return operator(*args, **(kwargs or {}))


def count_step_operators(method):
    settings = resolve_settings("torch", method=method, dataset="synthetic", train_size=8, test_size=8, batch_size=8)
    trainer = Trainer(settings, Batches(settings, load_dataset("synthetic")), "cpu", "torch")
    trainer.load_step(0, 0.1)
    with OperatorCounter() as operators:
        trainer.step()
    return operators.count


def test_mixfeat_adds_at_most_35_percent_to_the_operators_of_resnet20():
    vanilla, mixfeat = count_step_operators("vanilla"), count_step_operators("mixfeat")
    assert 150 < vanilla <= 188 and vanilla + 41 <= mixfeat <= 1.35 * vanilla  # mixing needs at least 41 passes


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_gathers_compute_eq_1_and_eq_2_exactly(dtype, memory_format):
    torch.manual_seed(0)
    a, b = torch.randint(-8, 9, (2, 3, 5)) / 8
    perm = torch.tensor([[1, 2, 0, 3, 4], [4, 0, 1, 2, 3], [0, 1, 2, 3, 4]])
    for site, passes in enumerate(build_gathers(a.to(dtype), b.to(dtype), perm)):
        x, gy = torch.randint(-4, 5, (2, 5, 3, 2, 4)).to(dtype)
        port_input, reference_input = x.clone(memory_format=memory_format).requires_grad_(), x.double().requires_grad_()
        y = apply_gathers(port_input, *passes).relu_()
        expected = (
            reference_input
            + a[site].view(5, 1, 1, 1) * reference_input
            + b[site].view(5, 1, 1, 1) * reference_input[perm[site]]
        ).relu()
        assert y.is_contiguous(memory_format=memory_format)
        y.backward(gy)
        expected.backward(gy.double())
        assert (
            y.dtype == dtype
            and torch.equal(y.double(), expected)
            and torch.equal(port_input.grad.double(), reference_input.grad)
        )


def test_half_precision_does_not_round_1_plus_a():
    a, b, x = (torch.tensor([[value]], dtype=torch.bfloat16) for value in (2**-9, -1, 1))
    ((forward, _),) = build_gathers(a, b, torch.tensor([[0]]))
    assert forward.compute_sums(x.view(1, 1, 1, 1)).item() == 2**-9


@pytest.mark.parametrize(
    "options",
    [
        *({"method": name} for name in ("mixfeat", "iid-mixfeat", "1d-mixfeat")),
        {"method": "inner-mixfeat", "alpha": 1},
        {"model": "resnet-b11", "location": 1},
        {"model": "resnet-b11", "location": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("choice", [TORCH, TORCH_CONTIGUOUS])
def test_gather_sites_match_the_reference(tiny_data, tiny_settings, options, choice):
    from cifar_runs.backends.chainer import backend as chainer_backend

    settings = tiny_settings(batch_size=5, test_size=5, **options)
    batches = Batches(settings, tiny_data)
    port, reference = Trainer(settings, batches, "cpu", choice), chainer_backend.Trainer(settings, batches, "cpu")
    for trainer in (port, reference):
        for step in range(3):
            trainer.train_step(step, 0.05)
    assert port.evaluate_split() == pytest.approx(reference.evaluate_split(), rel=1e-9)
    state = port.get_state()
    for name, array in reference.get_state().items():
        np.testing.assert_allclose(state[name], array, rtol=0, atol=1e-9, err_msg=name)


@pytest.fixture
def build_captured_trainer(monkeypatch, tiny_data):
    fake_cuda_graph.install_fake(monkeypatch)

    def build_trainer(settings, trainer_type=Trainer):
        return trainer_type(settings, Batches(settings, tiny_data), fake_cuda_graph.DEVICE, TORCH)

    return build_trainer


@pytest.mark.parametrize(
    ("method", "precision"),
    [*((name, "fp32") for name in torch_port.METHODS), ("mixfeat", "bf16"), ("ncmn1", "bf16"), ("gaussian", "fp64")],
)
def test_replays_give_the_eager_run_bit_for_bit(build_captured_trainer, tiny_data, tiny_settings, method, precision):
    model = "wrn-10-0.25" if torch_port.METHODS[method].noise else "resnet8"
    settings = dataclasses.replace(tiny_settings(method=method, model=model, batch_size=4), precision=precision)
    results = []
    for trainer in (build_captured_trainer(settings), Trainer(settings, Batches(settings, tiny_data), "cpu", "torch")):
        test_losses = []
        for step, lr in enumerate((0.03, 0.02, 0.01)):
            trainer.train_step(step, lr)
            test_losses.append([trainer.evaluate_split(image_count=count) for count in (4, 3)])
        results.append((trainer.run_step == trainer.step, trainer.pop_totals(), trainer.get_state(), test_losses))
    assert [is_eager for is_eager, *_ in results] == [False, True]
    np.testing.assert_equal(results[0][1:], results[1][1:])


@pytest.mark.parametrize("stale", ["lr", "plan", "draws"])
def test_value_baked_into_the_graph_is_detected_at_start_up(build_captured_trainer, tiny_settings, stale):
    class FaultyTrainer(Trainer):
        def load_step(self, step, lr):
            super().load_step(step, lr)
            # A new tensor in each step, while the graph keeps reading the one that it captured.
            if stale == "plan":
                self.plan = self.inputs.buffers["plan"].clone()
            if stale == "draws":
                self.source.buffers = {name: buffer.clone() for name, buffer in self.inputs.buffers.items()}
            if stale == "lr":
                self.optimizer.param_groups[0]["lr"] = lr

    with pytest.raises(RuntimeError, match="differs from the eager one"):
        build_captured_trainer(tiny_settings(precision="fp32"), FaultyTrainer)


@pytest.mark.parametrize(
    "host_operation",
    [lambda x: x.sum().item(), torch.Tensor.tolist, lambda x: x[x > 0], lambda x: x + torch.tensor([1, 2])],
)
def test_fake_graph_rejects_host_synchronization(build_captured_trainer, tiny_settings, host_operation):
    class FaultyTrainer(Trainer):
        def step(self):
            super().step()
            host_operation(self.totals)

    with pytest.raises(RuntimeError, match="not permitted when a stream is capturing"):
        build_captured_trainer(tiny_settings(batch_size=4), FaultyTrainer)


def test_no_eager_step_runs_after_the_capture(build_captured_trainer, tiny_settings):
    capturing = []

    class RecordingTrainer(Trainer):
        def step(self):
            capturing.append(torch._C._len_torch_dispatch_stack() > 0)
            super().step()

    build_captured_trainer(tiny_settings(batch_size=4), RecordingTrainer).train_step(0, 0.05)
    assert capturing == [False] * 5 + [True]  # two for the comparison and three for the warm-up


@pytest.mark.parametrize("prefetch", [False, True])
def test_step_inputs_hold_each_steps_arrays_in_any_order_of_steps(prefetch):
    def generate_inputs(step):
        rng = np.random.default_rng(step)
        return {"plan": rng.integers(9, size=(3, 2)), "odd": rng.random(3, "float32"), "empty": np.empty(0)}

    inputs = StepInputs(generate_inputs, torch.device("cpu"), prefetch)
    buffers = dict(inputs.buffers)
    for step in [*range(70), 1, 1000, 999, 1024]:
        inputs.load_step(step)
        np.testing.assert_equal({name: buffer.numpy() for name, buffer in buffers.items()}, generate_inputs(step))
