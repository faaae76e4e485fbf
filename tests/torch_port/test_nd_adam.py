"""Tests ND-Adam's operator and kernel launch counts, its batching of parameters, and its half-precision state."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torch_port import NDAdam, build_model, get_state


class OperatorCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += 1
        return operator(*args, **(kwargs or {}))


def get_layout(tensor):
    return tensor.shape, [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


class LaunchCounter(TorchDispatchMode):
    """A foreach op launches once if its lists match in shapes and strides (ATen's ForeachUtils.h), else per tensor."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "_foreach_" in operator.name():
            first, *others = ([get_layout(tensor) for tensor in arg] for arg in args if isinstance(arg, list))
            self.count += 1 if all(other == first for other in others) else len(first)
        elif operator.namespace == "aten" and not operator.is_view:
            self.count += 1
        return operator(*args, **(kwargs or {}))


def count_in_second_step(counter, name, method):
    """Return the count of the second step. Tensors on the meta device have no values, so a host read raises."""
    with torch.device("meta"):
        model, lr = build_model(name, 10, method).to(memory_format=torch.channels_last), torch.tensor(0.04)
    optimizer = NDAdam(model.parameters(), weight_decay=2e-5)
    optimizer.param_groups[0]["lr"] = lr
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    with counter:
        optimizer.step()
    return counter.count


@pytest.mark.parametrize("method", ["vanilla", "ncmn2"])
def test_wrn_28_step_has_at_most_150_operators_and_no_host_read(method):
    assert 0 < count_in_second_step(OperatorCounter(), "wrn-28-10", method) <= 150


@pytest.mark.parametrize(("name", "max_launches"), [("wrn-22-2", 122), ("wrn-28-2", 128), ("wrn-28-10", 167)])
def test_step_stays_within_its_kernel_launch_budget(name, max_launches):
    assert 0 < count_in_second_step(LaunchCounter(), name, "vanilla") <= max_launches


def test_parameters_with_skipped_steps_or_other_dtypes_update_as_they_would_separately():
    torch.manual_seed(0)
    joint_parameters = list(nn.Sequential(nn.Conv2d(2, 3, 3), nn.Linear(4, 5), nn.Linear(2, 2).double()).parameters())
    joint_parameters.append(nn.Parameter(torch.tensor(1.0)))
    separate_parameters = copy.deepcopy(joint_parameters)
    optimizers = [NDAdam(joint_parameters, torch.tensor(0.25), weight_decay=0.1)]
    optimizers += [NDAdam([parameter], 0.25, weight_decay=0.1) for parameter in separate_parameters]
    for step in range(4):
        for index, (first, second) in enumerate(zip(joint_parameters, separate_parameters, strict=True)):
            first.grad = second.grad = None if index % 3 == step else torch.randn_like(first)
        for optimizer in optimizers:
            optimizer.step()
    assert_close(joint_parameters, separate_parameters, rtol=0, atol=0)


@pytest.mark.parametrize("limit", [0, 60, 2**20])
def test_stacked_weights_update_as_they_would_separately(monkeypatch, limit):
    monkeypatch.setattr("torch_port.optimizers._MAX_STACKED_ELEMENTS", limit)
    torch.manual_seed(0)
    shapes = [(3, 2, 3, 3), (4, 5), (5, 2, 3, 3), (2, 2, 1, 1), (1, 5), (1, 2, 3, 3), (3, 2, 3, 3), (2, 5, 2)]
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    tensors[0] = tensors[0].contiguous(memory_format=torch.channels_last)
    joint_parameters = [nn.Parameter(tensor) for tensor in tensors]
    separate_parameters = copy.deepcopy(joint_parameters)
    optimizers = [NDAdam(joint_parameters), *(NDAdam([parameter]) for parameter in separate_parameters)]
    for step in range(5):
        for index, (first, second) in enumerate(zip(joint_parameters, separate_parameters, strict=True)):
            first.grad = None if index % 4 == step else torch.randn_like(first)  # so their step counts differ
            second.grad = copy.deepcopy(first.grad)
        for optimizer in optimizers:
            optimizer.step()
    assert_close(joint_parameters, separate_parameters, rtol=0, atol=1e-14)
    assert_close([p.grad for p in joint_parameters], [p.grad for p in separate_parameters], rtol=0, atol=0)


def run_steps(optimizer, step_count, gradient):
    for _ in range(step_count):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = torch.full_like(parameter, gradient)
        optimizer.step()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_state_equals_float32_state_also_after_loading(dtype):
    optimizers = [
        NDAdam([nn.Parameter(torch.zeros(2, dtype=param_dtype))], lr=0.0) for param_dtype in (dtype, torch.float32)
    ]
    for optimizer in optimizers:
        run_steps(optimizer, 301, gradient=2**-14)  # its square underflows in float16
    loaded = NDAdam([nn.Parameter(torch.zeros(2, dtype=dtype))])
    loaded.load_state_dict(optimizers[0].state_dict())
    expected = optimizers[1].state_dict()["state"]
    assert expected[0]["t"] == 301
    for optimizer in (optimizers[0], loaded, copy.deepcopy(loaded)):
        assert_close(optimizer.state_dict()["state"], expected, rtol=0, atol=0)


def test_state_that_was_saved_in_bfloat16_continues_in_float32():
    optimizer = NDAdam([nn.Parameter(torch.zeros(2, dtype=torch.bfloat16))])
    state = {"t": torch.tensor(256), "m": torch.ones(2), "v": torch.ones(2)}
    saved = {0: {key: value.bfloat16() for key, value in state.items()}}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": saved})
    run_steps(optimizer, 1, gradient=1.0)
    assert optimizer.state_dict()["state"][0]["t"].item() == 257


def test_get_state_reads_a_bfloat16_model():
    model = nn.Linear(2, 2).bfloat16()
    assert get_state(model, NDAdam(model.parameters()))["weight"].tolist() == model.weight.tolist()
