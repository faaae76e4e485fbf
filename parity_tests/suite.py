"""`mixfeat verify`: runs this directory's tests without pytest, and reports their results."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import hypothesis

from parity_tests import test_layers, test_mixing, test_networks, test_optimizers
from parity_tests.assertions import collect_results
from parity_tests.backends.base import Backend
from parity_tests.backends.recording import describe_reference
from parity_tests.backends.registry import get_backend, is_chainer_installed
from parity_tests.comparison.codes import Reason, Section, Title
from parity_tests.comparison.results import Result, assign_section, merge_results
from parity_tests.errors import CouldNotCheck
from parity_tests.report import Report, create_report
from parity_tests.strategies import PARAMETER_VALUES
from parity_tests.verification.recording import check_port

_MODULES = (test_mixing, test_layers, test_networks, test_optimizers)
# The tests that run before a sweep, each with the values to which its parameters are restricted.
_PREFLIGHT_TESTS: dict[Callable[..., None], dict[str, str]] = {
    test_mixing.test_every_kernel_of_mix_is_exact: {"backend": "torch"},
    test_mixing.test_mixfeat_is_the_same_in_both: {"dtype": "float32"},
    test_layers.test_batchnorm_is_the_same_in_both: {},
    test_networks.test_resnet20_with_mixfeat_is_the_same_in_both: {},
    test_optimizers.test_steps_on_given_gradients_are_the_same_in_both: {},
    test_optimizers.test_training_is_the_same_in_both: {"optimizer": "NesterovAG"},
}


@dataclass(frozen=True)
class SuiteTest:
    """A test function with one value for each of its parameters."""

    function: Callable[..., None]
    arguments: Mapping[str, Any]

    @property
    def name(self) -> str:
        """Derived from the function's name and the arguments, like pytest's test id. It also seeds the examples."""
        values = [value for key, value in self.arguments.items() if key not in ("reference", "port")]
        labels = ", ".join(value.name if isinstance(value, Backend) else value for value in values)
        words = self.function.__name__.removeprefix("test_").replace("_", " ")
        return f"{words} ({labels})" if labels else words

    @property
    def is_preflight(self) -> bool:
        ids = {key: value.framework if isinstance(value, Backend) else value for key, value in self.arguments.items()}
        return self.function in _PREFLIGHT_TESTS and _PREFLIGHT_TESTS[self.function].items() <= ids.items()


def verify_port(device: str = "auto", effort: int = 1, seed: int = 0) -> Report:
    """Check our PyTorch port against the live reference or, with no Chainer, against its recording.

    Args:
        device: "cpu", "cuda", "cuda:N", or "auto" for both where there is a GPU.
        effort: How many times each test is run, each time on other examples.
        seed: Chooses the examples.

    Returns:
        The report, if the port agrees. Otherwise ParityError or CouldNotCheck is raised.

    >>> verify_port("cpu").verdict
    'agrees'
    """
    results = []
    for current_device in ("cpu", "cuda") if device == "auto" else (device,):
        if current_device == "cuda" and device == "auto" and not get_backend("torch").has_gpu:
            results.append(Result(Title.CUDA_AND_CUPY, "skipped", reason=Reason.NO_GPU, section=Section.GPU))
        else:
            results += run_tests(current_device, seeds=[f"{seed} {repetition}" for repetition in range(effort)])
    return _create_suite_report(results, f"mixfeat verify --device {device} --effort {effort} --seed {seed}").require()


def check_device(device: str) -> Report:
    """Run a few seconds of the suite on one device, as before a sweep. The caller must check the verdict."""
    return _create_suite_report(run_tests(device, lambda test: test.is_preflight), f"mixfeat verify --device {device}")


def run_tests(
    device: str, select: Callable[[SuiteTest], bool] | None = None, seeds: Sequence[str] = ("0 0",)
) -> list[Result]:
    """A result for each selected test. A hypothesis test runs once for each of `seeds`."""
    port, results = get_backend("torch", device), []
    references: list[Backend] = []
    if is_chainer_installed():
        references.append(get_backend("chainer", device if get_backend("chainer").has_gpu else "cpu"))
        if references[0].device != device:
            results.append(Result(Title.REFERENCE_ON_CUPY, "skipped", reason=Reason.NO_CUPY))
    else:
        skipped = Result(Title.CHAINER_TESTS, "skipped", reason=Reason.RECORDING_USED)
        results += assign_section(Section.RECORDING, [*check_port(device), skipped])
    parameter_values = {**PARAMETER_VALUES, "reference": references, "port": [port], "backend": [*references, port]}
    for module in _MODULES:
        tests = filter(select, _collect_tests(module, parameter_values))
        results += assign_section(module.SECTION, (_run_test(test, seeds) for test in tests))
    if device == "cpu":
        return results
    return [replace(result, title=Title.ON_DEVICE(title=result.title, device=device)) for result in results]


def _create_suite_report(results: Sequence[Result], replay: str) -> Report:
    return create_report(Title.OUR_PORT(version=get_backend("torch").version), describe_reference(), results, replay)


def _collect_tests(module: ModuleType, parameter_values: Mapping[str, Sequence[Any]]) -> Iterator[SuiteTest]:
    for name, function in vars(module).items():
        if name.startswith("test_"):
            parameters = list(inspect.signature(function).parameters)
            for values in itertools.product(*(parameter_values[parameter] for parameter in parameters)):
                yield SuiteTest(function, dict(zip(parameters, values, strict=True)))


def _run_test(test: SuiteTest, seeds: Sequence[str]) -> Result:
    with collect_results() as passed_results:
        try:
            for seed in seeds if hypothesis.is_hypothesis_test(test.function) else seeds[:1]:
                hypothesis.seed(f"{seed} {test.name}")(test.function)
                test.function(**test.arguments)
        except AssertionError as failure:  # hypothesis adds the failing example as notes
            return Result(test.name, "differs", reason="\n".join([str(failure), *getattr(failure, "__notes__", ())]))
        except Exception as error:
            raise CouldNotCheck(f"The test {test.name!r} raised {type(error).__name__}.") from error
    return merge_results(test.name, passed_results)
