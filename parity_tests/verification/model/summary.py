"""Selects and orders the results of all scenarios for the report."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from parity_tests.comparison.codes import Cause, Note, Reason, Section, Title
from parity_tests.comparison.messages import Text
from parity_tests.comparison.results import Result, Stage, assign_section, has_difference, merge_results
from parity_tests.scenarios.model.pair import ModelPair
from parity_tests.verification.model import tensors
from parity_tests.verification.model.evaluation import ScenarioOutcome, collect_faults
from parity_tests.verification.model.initial_values import check_constants, check_initial_buffers
from parity_tests.verification.model.initializers import compare_initializers


class Summary(NamedTuple):
    results: list[Result]
    notes: list[Text]


def summarize_outcomes(
    pair: ModelPair,
    outcomes: Sequence[ScenarioOutcome],
    checkpoint_results: Sequence[Result],
    check_initial_state: bool,
) -> Summary:
    """`check_initial_state`: training starts from the models' own buffers, and not from given weights."""
    if blocker := outcomes[-1].blocker:
        return Summary([*checkpoint_results, blocker], [])
    models_differ = any(outcome.difference for outcome in outcomes)
    used_by_reference = dict.fromkeys(name for outcome in outcomes for name in outcome.reference_tensors_used)
    used_by_port = dict.fromkeys(name for outcome in outcomes for name in outcome.port_tensors_used)
    tensor_results = [
        *tensors.check_unpaired_tensors(pair, used_by_reference, used_by_port, models_differ),
        *tensors.list_unused_parameters(pair, used_by_reference, used_by_port),
        *_list_exclusions(pair),
    ]
    model_results = [result for outcome in outcomes for result in outcome.model_results]
    if models_differ:
        # An unpaired tensor has random values, so a difference without a cause may be only its consequence.
        has_unpaired_tensor = has_difference(tensor_results)
        faults = [fault for fault in collect_faults(outcomes).values() if fault.cause or not has_unpaired_tensor]
        layer_results = [*check_constants(pair), *_sort_by_execution(pair, outcomes, faults)]
        model_results = [result for result in model_results if result.status != "unchecked"]
    else:
        layer_results = _sort_by_execution(pair, outcomes, _merge_by_layer(pair, outcomes))
    if check_initial_state:
        tensor_results += check_initial_buffers(
            pair, () if models_differ else _find_used_without_gradient(pair, outcomes)
        )
    results = [
        *checkpoint_results,
        *assign_section(Section.TENSORS, tensor_results),
        *assign_section(Section.MIXFEAT, (result for outcome in outcomes for result in outcome.site_results)),
        *assign_section(Section.LAYERS, layer_results),
    ]
    results += assign_section(Section.WHOLE_MODEL, _drop_repeated_failures(model_results, has_difference(results)))
    if models_differ and pair.weight_map.is_search_truncated:
        results = [Result(Title.PAIRING, "unchecked", reason=Reason.TOO_MANY_PAIRINGS)]
    notes: list[Text] = (
        [Note.FLOAT32_CONSTANTS] if any(outcome.needed_float32_tolerance for outcome in outcomes) else []
    )
    first_difference = next((outcome.difference for outcome in outcomes if outcome.difference), None)
    if first_difference and first_difference.run.scenario.is_resized:
        notes.append(Note.ONLY_OTHER_SIZES_DIFFER(shape=pair.inputs.shape[1:]))
    if check_initial_state and (note := compare_initializers(pair)):
        notes.append(note)
    return Summary(results, notes)


def _find_used_without_gradient(pair: ModelPair, outcomes: Sequence[ScenarioOutcome]) -> set[str]:
    """The port's used parameters whose counterparts are in no call's graph."""
    differentiated = {name for outcome in outcomes for call in outcome.has_nonzero_gradient for name in call}
    if not differentiated:  # no output is differentiable, so weights cannot be told from tables
        return set()
    used = {name for outcome in outcomes for name in outcome.port_tensors_used}
    return {
        name
        for name, entry in pair.weight_map.entries.items()
        if name in used and pair.port.tensors[name].is_parameter
        if entry.reference_names and differentiated.isdisjoint(entry.reference_names)
    }


def _list_exclusions(pair: ModelPair) -> Iterator[Result]:
    if not pair.reference.wraps_inputs:
        yield Result(Title.INPUT_GRADIENTS, "skipped", reason=Reason.NDARRAYS_ONLY(framework=pair.reference.name))
    if pair.reference.calls_predictor:
        yield Result(Title.CLASSIFIER_LOSS, "skipped", reason=Reason.PORT_TAKES_NO_LABELS)
    for layout in {
        layout.path: layout for layout in reversed(pair.output_layouts) if not layout.keeps_indices
    }.values():
        reason = Reason.OUTPUT_REARRANGED(role="port" if layout.is_port else "reference", operation=layout.operation)
        yield Result(Title.OUTPUT_LAYOUT(name=layout.path), "skipped", reason=reason)
    if True not in pair.modes:
        yield Result(Title.TRAINING, "skipped", reason=Reason.INFERENCE_ONLY)


def _merge_by_layer(pair: ModelPair, outcomes: Sequence[ScenarioOutcome]) -> Iterator[Result]:
    """One result for each layer, from those of its tensors that agree."""
    results_by_layer: dict[str, list[Result]] = defaultdict(list)
    for outcome in outcomes:
        for result in outcome.tensor_results:
            results_by_layer[str(result.layer)].append(result)
    for layer, results in results_by_layer.items():
        if agreeing := [result for result in results if result.agrees]:
            yield replace(
                merge_results(pair.weight_map.describe_layer(layer), agreeing), stage=Stage.LAYER, layer=layer
            )


def _sort_by_execution(pair: ModelPair, outcomes: Sequence[ScenarioOutcome], results: Iterable[Result]) -> list[Result]:
    """In the order in which the reference first used the layers, with a layer's input before the layer."""
    positions: dict[str | None, int] = {}
    for outcome in outcomes:
        for name in outcome.reference_tensors_used:
            positions.setdefault(pair.reference.tensors[name].layer, len(positions))

    def get_sort_key(result: Result) -> tuple[int, bool]:
        reference_layer = result.layer and pair.weight_map.get_first_source_layer(result.layer)
        return positions.get(reference_layer, len(positions)), result.stage is not Stage.LAYER_INPUT

    return sorted(results, key=get_sort_key)


def _drop_repeated_failures(results: Iterable[Result], is_explained_above: bool) -> Iterator[Result]:
    """One fault fails every later call, so only the first failure of each stage and status is kept."""
    reported = set()
    for result in results:
        if result.status in ("agrees", "skipped") or result.stage is None:
            yield result
        elif (result.stage, result.status) not in reported:
            reported.add((result.stage, result.status))
            is_consequence = is_explained_above and result.differs and not result.cause
            yield replace(result, cause=Cause.FOLLOWS_FROM_ABOVE) if is_consequence else result
