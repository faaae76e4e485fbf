"""Recovery and statistical tests of the noise that a port of MN or NCMN samples internally.

The probe's convolutions are identities, and its input is so small that the variance is negligible relative to
BatchNorm's eps. BatchNorm then only subtracts the mean and divides by √eps, so pixel differences give u exactly.
"""

import math
from collections.abc import Callable

import numpy as np

from parity_tests.backends.recording import Case
from parity_tests.comparison.arrays import Arrays
from parity_tests.comparison.codes import Cause, Reason, Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result
from parity_tests.comparison.significance import (
    Finding,
    check_call_independence,
    compute_binomial_p,
    compute_ks_distance,
    compute_neighbor_p,
    compute_uniformity_p,
    diagnose_sigma,
    evaluate_findings,
)
from parity_tests.methods.repetition import CallDraws
from parity_tests.scenarios.ncmn import NOISE_METHODS, NCMNCaller
from parity_tests.verification.independence import IndependenceChecker, LayerInstance

SIGMA_RANGE = (0.05, 0.55)  # the range in which u is bounded away from 0 (it is a divisor) and float32 resolves it
_CALL_COUNT, _BATCH_SIZE, _CHANNEL_COUNT = 24, 128, 8
_EPS, _INPUT_SCALE = 1e-5, 2.0**-40
# The pixels of every feature map, with mean 0. In NCMN-2 the shift keeps the ReLU active at 0 and ±1, and one of
# the pixels ±64 makes it inactive.
_PIXELS = np.array([[0, 1, 1, 64, -1], [-1, -1, -64, 0, 1]]) * _INPUT_SCALE
_SHIFT = 4
_RESOLUTION = 1e-3


def check_sampled_noise(make_port: Callable[[Case], NCMNCaller], kind: str, sigma: float) -> Result:
    port = make_port(_make_probe_case(kind))
    outputs = [port.run_layer(port.inputs["x"], pass_noise=False).y.copy() for _ in range(_CALL_COUNT)]
    if outputs[0].shape != port.inputs["x"].shape or not np.isfinite(outputs).all():
        return Result(Title.SAMPLED_NOISE, "differs", reason=Reason.SMALL_INPUT_MALFORMED)
    gain = math.sqrt(_EPS) ** -sum(name.startswith("bn") for name in NOISE_METHODS[kind].layers)
    y = np.stack(outputs).astype(np.float64) / (_INPUT_SCALE * gain)
    pixel_spread = (
        abs(y[..., 0, 1] - y[..., 0, 2]) + abs(y[..., 1, 0] - y[..., 1, 1]) + abs(y[..., 0, 1] - y[..., 1, 4])
    )
    if (varying_fraction := float((pixel_spread > _RESOLUTION).mean())) > 0:
        cause = Cause.NOISE_PER_ELEMENT
        reason = Reason.NOISE_VARIES_WITHIN_MAP(fraction=varying_fraction)
        return Result(Title.SAMPLED_NOISE, "differs", pixel_spread.size, reason=reason, cause=cause)
    noises = {"u": y[..., 0, 1] - y[..., 0, 0]}
    if kind == "ncmn2":
        inactive_output = np.median(np.minimum(y[..., 0, 3], y[..., 1, 2]), axis=1, keepdims=True)
        u2 = (y[..., 0, 0] - inactive_output) / _SHIFT
        noises = {"u1": noises["u"] / np.where(u2 == 0, 1, u2), "u2": u2}
    findings = [finding for name, u in noises.items() for finding in _check_noise_distribution(name, u, sigma)]
    if kind == "ncmn2":
        cause = Cause.NOISE_SHARED_BY_CONVOLUTIONS
        findings.append(
            Finding(compute_neighbor_p(np.stack(list(noises.values())), 1.0, 0), Reason.U1_AND_U2_CORRELATED, cause)
        )
    return evaluate_findings(Title.SAMPLED_NOISE, sum(u.size for u in noises.values()), findings)


def check_noise_independence(
    create_caller: Callable[..., NCMNCaller], kind: str, rng: np.random.Generator
) -> tuple[list[Result], list[Text]]:
    """Return the results and the notes. `create_caller` takes the case, the dtype and `NCMNCaller`'s options."""
    case = _make_probe_case(kind)

    def create_instance(passes_optional_seeds: bool) -> LayerInstance:
        port = create_caller(case, "float32", passes_optional_seeds=passes_optional_seeds)
        return LayerInstance(port.caller, lambda x, train: port.run_layer(x, pass_noise=False, train=train))

    def read_draws(y: np.ndarray) -> CallDraws:
        return CallDraws((y[..., 0, 1] - y[..., 0, 0]).T)  # proportional to u, or to u1 u2

    return IndependenceChecker(create_instance, case.cast_inputs("float32")["x"], read_draws, rng).check_all()


def _make_probe_case(kind: str) -> Case:
    inputs: Arrays = {"x": np.broadcast_to(_PIXELS, (_BATCH_SIZE, _CHANNEL_COUNT, *_PIXELS.shape)).copy(order="C")}
    identity = np.zeros((_CHANNEL_COUNT, _CHANNEL_COUNT, 3, 3))
    identity[:, :, 1, 1] = np.eye(_CHANNEL_COUNT)
    for name in NOISE_METHODS[kind].layers:
        if name.startswith("conv"):
            inputs[f"{name}.weight"] = identity
        else:
            inputs[f"{name}.bias"] = np.full(_CHANNEL_COUNT, _SHIFT * _INPUT_SCALE / math.sqrt(_EPS) * (name == "bn1"))
    return Case("noise", kind, {"eps": _EPS, "stride": 1}, inputs)


def _check_noise_distribution(name: str, u: np.ndarray, sigma: float) -> list[Finding]:
    """Test that `u`, of shape (call_count, batch_size, channel_count), is i.i.d. uniform on 1 ± √3 σ."""
    noiseless_call_count = int((abs(u - 1) < _RESOLUTION).all(axis=(1, 2)).sum())
    measured_sigma, half_width = float(u.std()), math.sqrt(3) * sigma
    quantiles = (u - 1) / (2 * half_width) + 0.5
    if abs(u.mean() - 1) > 0.05 * measured_sigma:
        cause: Text = Cause.WRONG_NOISE_MEAN(mean=u.mean())
    elif not measured_sigma or compute_ks_distance((u - 1) / (2 * math.sqrt(3) * measured_sigma) + 0.5) > 0.025:
        cause = Cause.NOISE_NOT_UNIFORM
    elif math.isclose(measured_sigma * math.sqrt(3), sigma, rel_tol=0.02):
        cause = Cause.HALF_WIDTH_IS_SIGMA
    else:
        cause = diagnose_sigma(measured_sigma, sigma)
    is_in_range = bool((abs(u - 1) <= half_width + _RESOLUTION).all())
    reason = Reason.NOISE_RANGE(name=name, low=u.min(), high=u.max(), measured=measured_sigma, half_width=half_width)
    axis_names = {1: Title.BATCH, 2: Title.CHANNELS}
    return [
        Finding(
            float(not noiseless_call_count),
            Reason.NOISE_IS_ONE(name=name, count=noiseless_call_count, total=len(u)),
            Cause.NO_NOISE if noiseless_call_count == len(u) else Cause.NOISE_IN_SOME_CALLS,
        ),
        *check_call_independence(u, 1.0),
        *(
            Finding(
                compute_neighbor_p(u, 1.0, axis),
                Reason.NOISE_CORRELATED_ACROSS(name=name, axis=axis_name),
                Cause.NOISE_SHARED_ACROSS(axis=axis_name),
            )
            for axis, axis_name in axis_names.items()
        ),
        Finding(float(is_in_range), reason, cause),
        Finding(compute_uniformity_p(quantiles), reason, cause),
        Finding(compute_binomial_p((abs(quantiles - 0.5) > 0.49).sum(), u.size, 0.02), reason, cause),
    ]
