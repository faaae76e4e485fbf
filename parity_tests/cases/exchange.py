"""Export of the recorded cases for an external port, and verification of the results that it writes."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from parity_tests.atomic import create_files_atomically, is_temporary_file
from parity_tests.backends import CASE_KINDS
from parity_tests.backends.recording import (
    ACTIVATION_MODES,
    RECORDING_DIRECTORY,
    Case,
    encode_cases,
    get_activation_key,
    get_case_path,
    read_arrays,
    read_cases,
)
from parity_tests.cases.diagnosis import diagnose_case
from parity_tests.cases.localization import localize_case_faults, sort_result_keys
from parity_tests.comparison.arrays import Arrays, compare_arrays
from parity_tests.comparison.codes import Cause, Note, Reason, Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result, merge_results
from parity_tests.errors import CouldNotCheck
from parity_tests.methods.distributions import get_distribution
from parity_tests.methods.probes import Probe
from parity_tests.methods.recovery import DrawSample
from parity_tests.methods.sampler_checks import check_sampler
from parity_tests.report import Report, create_report
from parity_tests.verification.layer.replay import mix_with_matrix, replay_recovered_draws

_PRECISION_CAUSES = (Cause.MIXED_RESULT_DTYPES, Cause.RESULTS_UPCAST)  # with these, every layer would seem to differ


def export_cases(directory: str | Path, kinds: Sequence[str] = CASE_KINDS) -> list[Case]:
    """Write the cases recorded from Chainer to a new or empty directory."""
    directory = Path(directory)
    reference, cases = read_cases(RECORDING_DIRECTORY, _validate_kinds(kinds))
    contents = encode_cases(directory, reference, cases)
    subdirectories = {directory / "actual", *(path.parent for path in contents)} - {directory}
    try:
        # Files from an earlier export are allowed, so that an interrupted export can be repeated.
        for path in directory.rglob("*"):
            if path not in contents and path not in subdirectories and not is_temporary_file(path):
                raise FileExistsError
        for subdirectory in subdirectories:
            subdirectory.mkdir(parents=True, exist_ok=True)
        create_files_atomically(contents)
    except FileExistsError:
        raise CouldNotCheck(f"{directory} is not empty. Specify a new directory to avoid overwriting files.") from None
    except OSError as error:
        raise CouldNotCheck(f"{directory} cannot be written ({error.strerror}).") from None
    return cases


def check_cases(directory: str | Path, kinds: Sequence[str] = CASE_KINDS) -> Report:
    """Verify the results in `directory`/actual. Raise unless every case of `kinds` has results that agree."""
    directory = Path(directory)
    reference, cases = read_cases(directory)
    selected_cases = [case for case in cases if case.kind in _validate_kinds(kinds)]
    if not selected_cases:
        raise CouldNotCheck(f"{directory} contains no case of the kinds {', '.join(kinds)}.")
    if not any(get_case_path(directory, "actual", case.name).exists() for case in selected_cases):
        first_path = get_case_path(directory, "actual", selected_cases[0].name)
        raise CouldNotCheck(f"There are no results yet. The first is expected at {first_path}.")
    flags = [argument for kind in kinds for argument in ("--kind", kind)] if len(selected_cases) < len(cases) else []
    results, notes = [], []
    for case in selected_cases:
        case_results, case_notes = _check_case(directory, case)
        results += case_results
        notes += case_notes
    for kind in dict.fromkeys(case.kind for case in cases if case.kind not in kinds):
        results.append(Result(kind, "skipped", reason=Reason.KIND_NOT_REQUESTED))
    replay = shlex.join(["mixfeat", "cases", "check", str(directory.absolute()), *flags])
    return create_report(str(directory), Title.RECORDED_REFERENCE(name=reference), results, replay, notes).require()


def _validate_kinds(kinds: Sequence[str]) -> Sequence[str]:
    if unknown_kinds := [kind for kind in kinds if kind not in CASE_KINDS]:
        raise CouldNotCheck(f"Unknown kind {unknown_kinds[0]!r}. Choose from: {', '.join(CASE_KINDS)}.")
    return kinds


def _infer_dtype(arrays: Arrays) -> str:
    return "float64" if any(array.dtype == np.float64 for array in arrays.values()) else "float32"


def _check_case(directory: Path, case: Case) -> tuple[list[Result], list[Text]]:
    """Return the results and the notes."""
    if not (path := get_case_path(directory, "actual", case.name)).exists():
        reason = Reason.OF_SUBJECT(subject=str(path), reason=Reason.MISSING)
        return [Result(case.name, "differs", reason=reason, cause=Cause.NO_CASE_RESULTS)], []
    actual = read_arrays(directory, "actual", case.name)
    if case.kind == "sampler":
        return _check_sampler_case(case, actual), []
    dtype = _infer_dtype({key: array for key, array in actual.items() if key in case.expected})
    result = case.compare_results(Title.CASE(name=case.name, dtype=dtype), actual, dtype, sort_result_keys(case))
    if result.agrees:
        return [result], []
    cause = diagnose_case(case, actual, dtype)
    if not case.layers or cause in _PRECISION_CAUSES:
        return [replace(result, cause=cause)], []
    faults = localize_case_faults(case, actual, dtype)
    result = replace(result, cause=cause or (Cause.FOLLOWS_FROM_ABOVE if faults else None))
    return [*faults, result], _describe_activations(case, actual)


def _describe_activations(case: Case, actual: Arrays) -> list[Text]:
    prefixes = tuple(f"{mode}." for mode in ACTIVATION_MODES.values())
    if unknown_keys := sorted(key for key in actual if key.startswith(prefixes) and key not in case.activations):
        return [Note.UNKNOWN_ACTIVATIONS(name=case.name, count=len(unknown_keys), example=unknown_keys[0])]
    if actual.keys().isdisjoint(case.activations):
        return [Note.WRITE_ACTIVATIONS(name=case.name, example=get_activation_key(True, case.layers[0].name, "y"))]
    return []


def _check_sampler_case(case: Case, actual: Arrays) -> list[Result]:
    """Recover and test the draws from many calls of the port's layer on one probe, as `verify layer` does."""
    distribution = get_distribution("mixfeat", case.settings["sigma"])
    inputs = case.cast_inputs(_infer_dtype(actual))
    probe = Probe(inputs["x"], inputs["gy"], np.array(case.settings["probe_columns"]))
    shape = (case.settings["calls"], *probe.x.shape)
    for key in ("y", "gx"):
        if key not in actual or actual[key].shape != shape:
            problem = (
                Reason.SHAPE_MISMATCH(actual=actual[key].shape, expected=shape) if key in actual else Reason.MISSING
            )
            reason = Reason.OF_SUBJECT(subject=key, reason=problem)
            return [Result(case.name, "differs", reason=reason, cause=Cause.WRONG_RESULT_LAYOUT)]
    forward_results, backward_results, mixings = [], [], []
    for y, gx in zip(actual["y"], actual["gx"], strict=True):
        replay = replay_recovered_draws(probe, y, distribution, mix_with_matrix)
        forward_results.append(replay.forward)
        if replay.mixing is None or replay.check_gradient is None:
            break
        mixings.append(replay.mixing)
        backward_results.append(replay.check_gradient(gx))
    inference = compare_arrays(Title.INFERENCE, actual.get("y_inference"), probe.x)
    if inference.differs and inference.count:
        inference = replace(inference, cause=Cause.NOT_IDENTITY_AT_INFERENCE)
    results = [merge_results(Title.FORWARD, forward_results), inference]
    if results[0].agrees:
        results.append(merge_results(Title.BACKWARD, backward_results))
        results += check_sampler(DrawSample.from_mixings(mixings, distribution), distribution, np.random.default_rng(0))
    return [replace(result, title=Title.PART_OF_CASE(name=case.name, part=result.title)) for result in results]
