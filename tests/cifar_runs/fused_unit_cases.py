"""Generated fused units, and PyTorch's results for them, shared by the tests of the Numba and the Triton kernels."""

from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import strategies as st
from torch.nn import functional

EPS = 2e-5
SPATIAL_SIZES = st.one_of(st.integers(1, 13), st.just(37))


@dataclass
class Case:
    """One configuration of a unit. `features` names its optional operations and input variants."""

    shape: tuple = (3, 5, 7, 17)
    out_channels: int = 18
    kernel_size: int = 3
    stride: int = 1
    features: frozenset = frozenset({"norm", "relu", "mixing", "residual", "dx_addend"})
    mean: float = 0.0
    thread_count: int = 2
    seed: int = 0


@st.composite
def cases(draw, spatial_sizes=SPATIAL_SIZES):
    channel_counts = st.one_of(st.integers(1, 20), st.sampled_from([31, 32, 33, 48, 70, 90]))
    kernel_size = draw(st.sampled_from([0, 1, 3, 3]))
    feature_names = [
        "norm",
        "running",
        "noise",
        "relu",
        "gain",
        "mixing",
        "residual",
        "narrow residual",
        "dx_addend",
        "strided",
    ]
    return Case(
        shape=(draw(st.integers(1, 7)), draw(spatial_sizes), draw(spatial_sizes), draw(channel_counts)),
        out_channels=draw(channel_counts),
        kernel_size=kernel_size,
        stride=draw(st.sampled_from([1, 1, 2, 3])) if kernel_size else 1,
        features=frozenset(name for name in feature_names if draw(st.booleans())),
        mean=draw(st.sampled_from([0.0, 0.0, 100.0])),
        thread_count=draw(st.integers(1, 2)),
        seed=draw(st.integers(0, 2**32)),
    )


def make_inputs(case, dtype):
    """Return every array that `case` uses. No ReLU input is near 0, where rounding could change its gradient."""
    rng, (batch_size, height, width, channels) = np.random.default_rng(case.seed), case.shape
    out_shape = (
        batch_size,
        -(-height // case.stride),
        -(-width // case.stride),
        case.out_channels if case.kernel_size else channels,
    )
    arrays = {"x": case.mean + rng.normal(size=case.shape), "dy": rng.normal(size=out_shape)}
    if "norm" in case.features:
        arrays |= {"weight": rng.choice([-1, 1], channels) * rng.uniform(0.5, 2, channels)}
        arrays |= {"bias": rng.choice([-1, 1], channels) * rng.uniform(0.1, 1, channels)}
        if "running" in case.features or batch_size * height * width < 4:
            arrays["running"] = np.array([case.mean + rng.normal(size=channels), rng.uniform(0.5, 2, channels)])
        if "noise" in case.features:
            arrays["noise"] = rng.uniform(0.5, 1.5, (batch_size, channels))
    if "gain" in case.features:
        arrays["gain"] = rng.normal(size=(batch_size, channels))
    if "mixing" in case.features:
        arrays |= {"a": rng.normal(size=batch_size), "b": rng.normal(size=batch_size)}
    if case.kernel_size:
        arrays["filters"] = rng.normal(size=(case.out_channels, channels, case.kernel_size, case.kernel_size))
    if "residual" in case.features:
        is_narrow = "narrow residual" in case.features
        arrays["residual"] = rng.normal(size=out_shape)[..., : (out_shape[3] + 1) // 2 if is_narrow else None]
    if "dx_addend" in case.features:
        arrays["dx_addend"] = rng.normal(size=case.shape)
    arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    arrays["perm"] = np.array([1, 2, 0]) if batch_size == 3 else rng.permutation(batch_size)
    while "relu" in case.features and (is_near_zero := abs(run_pytorch(case, arrays, torch.float64)["z"]) < 1e-3).any():
        arrays["x"][is_near_zero] += rng.normal(0, 0.2, is_near_zero.sum()).astype(dtype)
    return arrays


def run_pytorch(case, arrays, dtype):
    tensors = {name: torch.tensor(array, dtype=dtype, requires_grad=True) for name, array in arrays.items()}
    z = tensors["x"]
    if "weight" in tensors:
        mean, variance = (
            tensors["running"] if "running" in tensors else (z.mean((0, 1, 2)), z.var((0, 1, 2), correction=0))
        )
        z = (z - mean) / (variance + EPS).sqrt()
        if "noise" in tensors:
            z = z + (z * (tensors["noise"][:, None, None] - 1)).detach()
        z = z * tensors["weight"] + tensors["bias"]
    y = z.relu() if "relu" in case.features else z
    if "gain" in tensors:
        y = y * tensors["gain"][:, None, None]
    if "a" in tensors:
        y = y + tensors["a"].view(-1, 1, 1, 1) * y + tensors["b"].view(-1, 1, 1, 1) * y[arrays["perm"]]
    if case.kernel_size:
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # see torch_port.Conv
            y = functional.conv2d(
                y.movedim(3, 1), tensors["filters"], None, case.stride, case.kernel_size // 2
            ).movedim(1, 3)
    if "residual" in tensors:
        y = y + functional.pad(tensors["residual"], (0, y.shape[3] - tensors["residual"].shape[3]))
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        ((y * tensors["dy"]).sum() + (tensors["x"] * tensors.get("dx_addend", 0)).sum()).backward()
    results = {name: tensors[name].grad for name in ("x", "weight", "bias", "filters") if name in tensors}
    results |= {"z": z, "y": y, "mean": y.mean((0, 1, 2)), "variance": y.var((0, 1, 2), correction=0)}
    return {name: tensor.numpy(force=True) for name, tensor in results.items()}


def make_strided(maps):
    """Return a strided copy of `maps`, with NaN in the padding between pixels and between rows."""
    padded = np.full(np.add(maps.shape, (0, 0, 1, 3)), np.nan, maps.dtype)
    padded[:, :, 1:, 2:-1] = maps
    return padded[:, :, 1:, 2:-1]


def assert_matches_pytorch(case, arrays, actual, dtype, growth=1, operand_error=0):
    """The tolerance is 16 times PyTorch's float32 error, scaled to `dtype`'s eps, times the algorithm's error `growth`.

    `operand_error` is the relative error of operands that are stored or multiplied in less than float32's precision.
    """
    expected = run_pytorch(case, arrays, torch.float64)
    float32_reference = run_pytorch(case, arrays, torch.float32)
    assert actual.keys() == expected.keys() - {"z"}
    float32_eps = np.finfo("float32").eps
    # PyTorch sums pairwise. The kernels sum pixels, rows and images sequentially, with error √n / 6 eps for n terms.
    summation_factor = 1 + np.sqrt(sum(case.shape[:3])) / 6
    # The error of a sum with cancellation scales with its terms, even if PyTorch's result happens to be exact.
    gradient_term = abs(arrays["dy"]).max() * abs(arrays.get("filters", 1 + abs(arrays["dy"]))).max()
    term_magnitudes = {
        "mean": abs(expected["y"]).max(),
        "variance": abs(expected["y"]).max() * expected["variance"].max() ** 0.5,
    }
    for name, values in actual.items():
        magnitude = max(abs(expected[name]).max(), term_magnitudes.get(name, 0 if name == "y" else gradient_term))
        error = max(abs(float32_reference[name] - expected[name]).max(), summation_factor * float32_eps * magnitude)
        tolerance = 16 * growth * error * np.finfo(dtype).eps / float32_eps + operand_error * magnitude
        np.testing.assert_allclose(values, expected[name], rtol=0, atol=tolerance, equal_nan=False, err_msg=name)
