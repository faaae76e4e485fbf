"""Checks our port, and the matrix form of eq. 1, against the cases recorded from Chainer 4.4.0."""

from parity_tests.backends import CASE_KINDS
from parity_tests.backends.patching.generators import seed_global_rngs
from parity_tests.backends.recording import RECORDING_DIRECTORY, read_cases
from parity_tests.backends.registry import get_backend
from parity_tests.comparison.codes import Title
from parity_tests.comparison.results import Result, merge_results
from parity_tests.methods.distributions import compute_coefficients
from parity_tests.methods.mixing_matrix import apply_matrix, build_mixing_matrix
from parity_tests.scenarios.recorded_cases import run_case

DETERMINISTIC_KINDS = tuple(kind for kind in CASE_KINDS if kind != "sampler")
_DTYPES = ("float32", "float64")


def check_matrix_form() -> Result:
    results = []
    for case in read_cases(RECORDING_DIRECTORY, ["mix", "mixfeat"])[1]:
        for dtype in _DTYPES:
            inputs = case.cast_inputs(dtype)
            matrix = build_mixing_matrix(*compute_coefficients(inputs), inputs["perm"])
            actual = {"y": apply_matrix(matrix, inputs["x"]), "gx": apply_matrix(matrix.T, inputs["gy"])}
            results.append(case.compare_results(Title.CASE_IN_DTYPE(name=case.name, dtype=dtype), actual, dtype))
    return merge_results(Title.MATRIX_FORM, results, ": ")


def check_port(device: str = "cpu") -> list[Result]:
    """The matrix form, and `torch_port` on `device` in both precisions."""
    backend, results = get_backend("torch", device), [check_matrix_form()]
    with seed_global_rngs(0):
        for kind in DETERMINISTIC_KINDS:
            case_results = (
                case.compare_results(
                    Title.CASE_IN_DTYPE(name=case.name, dtype=dtype), run_case(case, backend, dtype), dtype
                )
                for case in read_cases(RECORDING_DIRECTORY, [kind])[1]
                for dtype in _DTYPES
            )
            results.append(merge_results(Title.RECORDED_CASES(kind=kind), case_results, ": "))
    return results
