"""Decides whether the causes and locations in a mutant's results are true of its injected fault."""

import math

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from parity_tests.backends.pytree import tree_leaves_with_path
from parity_tests.comparison.codes import Cause, Section, Title
from parity_tests.comparison.messages import Message
from parity_tests.comparison.results import Stage

from .direct_run import sample_inputs
from .training_pairs import TrainingPair


def find_true_locations(mutant):
    """A location is a stage with a layer, a tensor or a section of the report."""
    if not isinstance(mutant, TrainingPair):
        return find_model_locations(mutant)
    if mutant.mutation_index < mutant.first_optimizer_point:
        stages = (Stage.OUTPUTS, Stage.GRADIENTS, *[Stage.STATE] * (mutant.injected_fault.name == "momentum"))
        return find_model_locations(mutant) | {(stage, Section.FIRST_DIFFERENCE) for stage in stages}
    is_in_schedule = mutant.mutation_index >= mutant.first_schedule_point
    return {(Stage.STATE, Section.FIRST_DIFFERENCE), *[(None, Section.SCHEDULE)] * is_in_schedule}


def find_model_locations(mutant):
    """The (stage, layer or tensor) pairs that contain the fault or border on it, from the correct port's graph.

    The graph is cut at each layer that has a one-to-one counterpart. At any other, no activation can be compared, so
    the nearest locations are beyond it.
    """
    pair = type(mutant)(mutant.seed)
    point = pair.mutation_points[mutant.mutation_index]
    point.rule.port_calls = []
    sources, sinks = record_graph(pair)
    rule_inputs, rule_outputs = ([call[index] for call in point.rule.port_calls] for index in (0, 1))
    rule_outputs = [y for _, y in tree_leaves_with_path(rule_outputs, torch.Tensor)]
    locations = {location for location, x in sources if has_dependency(rule_inputs, x)}
    if point.is_in_layer:
        locations |= {(Stage.LAYER, name) for name in point.rule.layers}
        if pair.one_to_one_layers.issuperset(point.rule.layers):
            return locations
    # Operations of the rule may also precede or follow its own layers.
    locations |= {(Stage.LAYER_INPUT, name) for name in point.rule.layers}
    locations |= {(Stage.LAYER_OUTPUT_GRADIENT, name) for name in point.rule.layers}
    return locations | {location for location, y in sinks if has_dependency(y, rule_outputs)}


def record_graph(pair):
    """Run the port. Return (location, tensors) for the starts and for the ends of the paths between its layers."""
    sources, sinks = [], []

    def record_layer(name, args, output):
        sinks.append(((Stage.LAYER_INPUT, name), args))
        if name in pair.one_to_one_layers:
            output = tree_map_only(torch.Tensor, lambda y: y.detach().requires_grad_(), output)
        sources.append(((Stage.LAYER_OUTPUT_GRADIENT, name), output))
        return output

    for name, module in pair.modules.items():
        module.register_forward_hook(lambda _, args, output, name=name: record_layer(name, args, output))
    inputs = {}
    for key, array in sample_inputs(pair, pair.input_shape, 1, np.random.default_rng(0)).items():
        inputs[key] = torch.tensor(array, requires_grad=array.dtype.kind == "f")
        sources.append(((Stage.GRADIENTS, f"input[{key!r}]" if pair.inputs else "input[0]"), inputs[key]))
    outputs = dict(tree_leaves_with_path(pair.port.double()(**inputs), torch.Tensor))
    for path, y in outputs.items():  # an argmax is not in the graph, and stands next to its operand
        sinks.append(((Stage.OUTPUTS, path), y if y.is_floating_point() else next(iter(outputs.values()))))
    return sources, sinks


def has_dependency(outputs, inputs):
    outputs, inputs = (
        [x for x in tree_leaves(tree) if torch.is_tensor(x) and x.requires_grad] for tree in (outputs, inputs)
    )
    if not outputs or not inputs:
        return False
    gradients = torch.autograd.grad(sum(y.sum() for y in outputs), inputs, retain_graph=True, allow_unused=True)
    return any(gradient is not None for gradient in gradients)


def get_location(result):
    """None for a result that is about a whole call."""
    if result.section in (Section.FIRST_DIFFERENCE, Section.SCHEDULE):
        return result.stage, result.section
    name = result.layer or result.tensor
    return name and (result.stage, name)


def get_alternative_location(result):
    """The input of an earlier layer, if the result names the layout there as an alternative."""
    if getattr(result.title, "code", None) is not Title.LOCATION_OR_LAYOUT:
        return None
    return Stage.LAYER_INPUT, dict(dict(result.title.values)["layer"].values)["port"]


def is_true_cause(cause, true_causes):
    code, values = (cause.code, dict(cause.values)) if isinstance(cause, Message) else (cause, {})
    if code is Cause.ALL_OF:
        return all(is_true_cause(part, true_causes) for part in values["causes"])
    if code is Cause.REGISTERED:
        code, values = values["name"], values["fields"]
    return code in true_causes and all(is_equal(values[key], value) for key, value in true_causes[code].items())


def is_equal(actual, expected):
    return math.isclose(actual, expected, rel_tol=1e-5) if isinstance(actual, float) else actual == expected
