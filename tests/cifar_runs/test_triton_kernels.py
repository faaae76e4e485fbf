"""The Triton kernels against PyTorch in float64: in Triton's interpreter, and on a GPU in the tests marked gpu."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fused_unit_cases import EPS, Case, assert_matches_pytorch, cases, make_inputs, make_strided, run_pytorch
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

pytest.importorskip("triton")

from cifar_runs.backends.torch.precision import apply_precision
from cifar_runs.fused.triton_kernels import activation, convolution, launching, moments
from cifar_runs.fused.triton_kernels.backend import TritonBackend
from cifar_runs.fused.unit import Mixing, Norm, Unit
from cifar_runs.protocol.precision import UNIT_ROUNDOFF

GUARD_ELEMENTS = 4096
ALL_FEATURES = frozenset({"norm", "noise", "relu", "gain", "mixing", "residual", "narrow residual", "dx_addend"})


def launch_with_guard_regions(kernel, grid, *arguments, **options):
    """Run a kernel on copies of its tensors between guard regions, which read as NaN or as negative indices."""
    copies = []

    def copy_between_guards(tensor):
        memory = tensor.new_empty(tensor.numel() + 2 * GUARD_ELEMENTS)
        memory.view(torch.uint8).fill_(255)[:: tensor.itemsize] -= len(copies) + 1  # a distinct NaN for each tensor
        copy = memory.as_strided(tensor.shape, tensor.stride(), GUARD_ELEMENTS).copy_(tensor)
        copies.append((tensor, copy, memory, memory.clone()))
        return copy

    launching.launch_kernel(kernel, grid, *tree_map_only(torch.Tensor, copy_between_guards, arguments), **options)
    for tensor, copy, memory, original in copies:
        for guard in (slice(None, GUARD_ELEMENTS), slice(-GUARD_ELEMENTS, None)):
            assert torch.equal(memory[guard].view(torch.uint8), original[guard].view(torch.uint8))
        if not torch.equal(memory.view(torch.uint8), original.view(torch.uint8)):
            tensor.copy_(copy)


def allocate_poisoned_output(size, dtype, device):
    return launching.allocate_output(size, dtype, device).fill_(math.nan if dtype.is_floating_point else 2**30)


@pytest.fixture
def device(triton_device, monkeypatch):
    for module in (activation, convolution, moments):
        monkeypatch.setattr(module, "launch_kernel", launch_with_guard_regions)
        monkeypatch.setattr(module, "allocate_output", allocate_poisoned_output)
    return torch.device(triton_device)


def run_kernels(case, arrays, precision, device, candidate_index=1):
    """`candidate_index` selects, in each pass, one of cuDNN (0) and the block sizes that autotuning tries."""

    def run_candidate(conv_pass, conv, *arguments):
        candidates = [None, *conv_pass.list_configs(conv)]
        return conv_pass.run_candidate(conv, arguments, candidates[candidate_index % len(candidates)])

    backend = TritonBackend(precision, device)
    backend.autotuner = SimpleNamespace(run_pass=run_candidate)
    parameter_dtype = torch.promote_types(backend.dtype, torch.float32)
    tensors = {}
    for name, array in arrays.items():
        if name in ("x", "dy", "residual", "dx_addend"):
            array = make_strided(array) if "strided" in case.features else array
            tensors[name] = torch.from_numpy(array).to(device, backend.dtype).permute(0, 3, 1, 2)
        else:
            tensors[name] = torch.tensor(array).to(device, torch.int64 if name == "perm" else parameter_dtype)
    x, norm = tensors["x"], None
    if "weight" in tensors:
        is_training = "running" not in tensors
        statistics = backend.compute_moments(x).pool_tiles() if is_training else tensors["running"]
        norm = Norm(statistics.unbind(), tensors["weight"], tensors["bias"], EPS, is_training)
    mixing = Mixing(tensors["a"], tensors["b"], tensors["perm"]) if "a" in tensors else None
    has_relu = "relu" in case.features
    unit = Unit(norm, tensors.get("noise"), has_relu, tensors.get("gain"), mixing, tensors.get("filters"), case.stride)
    # oneDNN stands in for cuDNN on the CPU, and has the fault that `torch_port.Conv` describes.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), apply_precision(str(device), precision):
        y, y_moments, saved = backend.forward(unit, x, tensors.get("residual"))
        gradients = backend.backward(unit, x, saved, tensors["dy"], tensors.get("dx_addend"), True)
    mean, variance = y_moments.pool_tiles()
    results = gradients._asdict() | {"x": gradients.x.movedim(1, 3), "y": y.movedim(1, 3)}
    results |= {"mean": mean, "variance": variance}
    return {name: tensor.double().numpy(force=True) for name, tensor in results.items() if tensor is not None}


def check_case(case, precision, device, candidate_index):
    arrays = make_inputs(case, "float32")
    if precision == "bf16":
        for name in arrays.keys() & {"x", "dy", "residual", "dx_addend"}:
            arrays[name] = torch.tensor(arrays[name]).bfloat16().float().numpy()
        assume("relu" not in case.features or abs(run_pytorch(case, arrays, torch.float64)["z"]).min() > 1e-5)
    actual = run_kernels(case, arrays, precision, device, candidate_index)
    # The activation, the filters and the result are each truncated, which errs by up to twice the unit roundoff.
    operand_error = 3 * 2 * UNIT_ROUNDOFF[precision] if precision in ("tf32", "bf16") else 0
    dtype = "float64" if precision == "fp64" else "float32"
    assert_matches_pytorch(case, arrays, actual, dtype, operand_error=operand_error)


@pytest.mark.parametrize("precision", ["fp64", "fp32", "bf16"])
@settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(case=cases(spatial_sizes=st.integers(1, 9)), candidate_index=st.integers(0, 7))
@example(case=Case(shape=(1, 1, 1, 1), out_channels=1), candidate_index=1)
@example(case=Case(features=ALL_FEATURES), candidate_index=1)
@example(case=Case(shape=(3, 16, 16, 16), out_channels=32, stride=2, features=ALL_FEATURES), candidate_index=1)
@example(case=Case(shape=(3, 8, 8, 70), kernel_size=0, features=ALL_FEATURES, mean=100.0), candidate_index=1)
def test_unit_matches_pytorch(device, precision, case, candidate_index):
    check_case(case, precision, device, candidate_index)


@pytest.mark.parametrize("candidate_index", range(8))
@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_every_autotuning_candidate_matches_pytorch(device, precision, candidate_index):
    if precision == "tf32" and device.type == "cpu":  # the interpreter has no TF32, so a second shape is tested
        case, precision = Case(shape=(2, 5, 3, 3), out_channels=16, stride=2), "fp32"
    else:
        case = Case(shape=(3, 5, 5, 36), out_channels=70, features=ALL_FEATURES)
    check_case(case, precision, device, candidate_index)


@pytest.mark.parametrize("shape", [(8, 5, 32, 32), (300, 20, 1, 1), (5, 70, 9, 13)])
@pytest.mark.parametrize(("precision", "mean"), [("fp32", 1e2), ("fp32", -1e4), ("fp64", 1e8)])
def test_variance_is_accurate_under_a_large_mean(device, monkeypatch, shape, precision, mean):
    monkeypatch.setattr(moments, "_POOL_BLOCK", 16)  # so that pooling takes several iterations
    backend = TritonBackend(precision, device)
    x = torch.tensor(mean + np.random.default_rng(0).normal(size=shape)).to(device, backend.dtype)
    expected = torch.stack((x.double().mean((0, 2, 3)), x.double().var((0, 2, 3), correction=0)))
    # Each tile's mean is rounded relative to the mean; E[x²] - E[x]² would be rounded relative to its square.
    tolerance = torch.finfo(backend.dtype).eps * abs(mean)
    torch.testing.assert_close(backend.compute_moments(x).pool_tiles().double(), expected, rtol=tolerance, atol=0)


@pytest.mark.parametrize("update", [False, True])
def test_running_statistics_follow_pytorch(device, update):
    torch.manual_seed(0)
    x, backend = 3 + torch.randn(5, 70, 7, 9, dtype=torch.float64, device=device), TritonBackend("fp64", device)
    actual, expected = (torch.nn.BatchNorm2d(70, momentum=0.3, device=device).double() for _ in range(2))
    expected.train(update)(x)
    halves = [backend.compute_moments(half) for half in x.split((30, 40), 1)]
    backend.compute_statistics(actual, backend.concatenate_moments(*halves), 5 * 7 * 9, update)
    for name in ("running_mean", "running_var"):
        torch.testing.assert_close(getattr(actual, name), getattr(expected, name), rtol=1e-14, atol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("kernel_size", "stride"), [(0, 1), (1, 1), (3, 1), (3, 2)])
@pytest.mark.parametrize("name", ["x", "dy"])
def test_nan_propagates_exactly_as_in_pytorch(device, kernel_size, stride, name):
    features = frozenset({"relu", "mixing"})
    case = Case(shape=(4, 7, 7, 5), out_channels=3, kernel_size=kernel_size, stride=stride, features=features)
    arrays = make_inputs(case, "float32")
    arrays[name][1, 2, 2] = np.nan
    actual, expected = run_kernels(case, arrays, "fp32", device), run_pytorch(case, arrays, torch.float32)
    assert any(np.isnan(values).any() for values in actual.values())
    for key, values in actual.items():
        np.testing.assert_array_equal(np.isnan(values), np.isnan(expected[key]), err_msg=key)


def test_guard_regions_detect_an_out_of_bounds_store(device, monkeypatch):
    from_size = activation.MapShape.from_size
    monkeypatch.setattr(activation.MapShape, "from_size", lambda size: from_size((size[0] + 1, *size[1:])))
    with pytest.raises(AssertionError):
        activation.compute_activation(torch.ones(2, 4, 3, 3, device=device), activation.Activation(), torch.float32)


X, ONES, FILTERS = torch.zeros(3, 5, 4, 4), torch.ones(3), torch.zeros(2, 5, 3, 3)
HUGE = torch.zeros(()).expand(2**11, 2**10, 32, 32)


@pytest.mark.parametrize(
    ("unit", "x", "residual", "message"),
    [
        (Unit(), X.half(), None, "x must be torch.float32"),
        (Unit(), X.to("meta"), None, "on cpu; got .* on meta"),
        (Unit(), X[:0], None, "no empty dimension"),
        (Unit(), X[0], None, "must have the shape"),
        (Unit(), HUGE, None, "x has the shape .* 32-bit offsets"),
        (Unit(filters=torch.zeros(2**10, 1, 1, 1)), HUGE[:, :1], None, "y has the shape .* 32-bit offsets"),
        (Unit(), X, X[:2], "residual must be"),
        (Unit(filters=FILTERS), X, X, "residual must be"),
        (Unit(filters=FILTERS[:, :4]), X, None, "5 input channels"),
        (Unit(filters=FILTERS[..., :2]), X, None, "1×1 or 3×3"),
        (Unit(filters=FILTERS.double()), X, None, "filters must be torch.float32"),
        (Unit(filters=FILTERS, stride=0), X, None, "stride"),
        (Unit(stride=2), X, None, "stride"),
        (Unit(gain=torch.ones(2, 5)), X, None, "gain must be"),
        (Unit(gain=torch.ones(5, 3).T), X, None, "gain must be contiguous"),
        (Unit(noise=torch.ones(3, 5)), X, None, "needs a norm"),
        (Unit(Norm(torch.ones(2, 5), ONES, ONES, EPS, True)), X, None, "weight must be"),
        (Unit(mixing=Mixing(ONES[:2], ONES, torch.arange(3))), X, None, "a must be"),
        (Unit(mixing=Mixing(ONES, ONES, torch.arange(3).int())), X, None, "permutation must be"),
        *((Unit(mixing=Mixing(ONES, ONES, torch.tensor([0, 1, last]))), X, None, "0 to 2 once") for last in (3, -1, 1)),
    ],
)
def test_invalid_forward_arguments_are_rejected(unit, x, residual, message):
    with pytest.raises(ValueError, match=message):
        TritonBackend("fp32", torch.device("cpu")).forward(unit, x, residual)


@pytest.mark.parametrize(("grad_y", "grad_addend", "message"), [(X, None, "grad_y"), (X[:, :2], X[:2], "grad_addend")])
def test_invalid_backward_arguments_are_rejected(grad_y, grad_addend, message):
    with pytest.raises(ValueError, match=f"{message} must be"):
        TritonBackend("fp32", torch.device("cpu")).backward(Unit(filters=FILTERS), X, None, grad_y, grad_addend, True)
