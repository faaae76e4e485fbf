"""The state of a pair under construction: its random choices, its layers and its mutation points."""

import functools
from dataclasses import dataclass, field

import numpy as np

from parity_tests import verify_model

from .frameworks import Port, Reference, chainer


@dataclass
class RuleApplication:
    """One application of a grammar rule."""

    layers: list = field(default_factory=list)  # the port's names of the layers that the rule itself added
    port_calls: list | None = None  # if set, it receives the (arguments, result) of each call of the port's function


@dataclass(frozen=True)
class MutationPoint:
    """A fault that can be injected. `causes` maps each true cause to the values that its message must have.

    A cause is a `Cause` code, or the name of an entry of a registry in `parity_tests.diagnosis`.
    """

    name: str
    causes: dict
    rule: RuleApplication
    is_in_layer: bool  # otherwise it is in the operations between layers
    is_specific: bool  # to a kind of pair: a fault of layout, size or training


def record_rule(build):
    """Decorate a grammar rule, so that the layers and mutation points that it adds are attributed to it."""

    @functools.wraps(build)
    def apply_rule(self, *args, **kwargs):
        self.rule_stack.append(rule := RuleApplication())
        reference_fn, port_fn, shape = build(self, *args, **kwargs)
        self.rule_stack.pop()

        def run_port(*inputs):
            result = port_fn(*inputs)
            if rule.port_calls is not None:
                rule.port_calls.append((inputs, result))
            return result

        return reference_fn, run_port, shape

    return apply_rule


def describe_scaling(factor):
    return {"a factor": {"factor": factor}, "scaled branch": {"factor": factor}}


def describe_setting(key, expected, actual):
    return {"another setting": {"key": key, "expected": expected, "actual": actual}}


def describe_substitution(expected, actual):
    return {"another operation": {"expected": expected, "actual": actual}}


class PairBuilder:
    has_channel_axis = True  # axis 1 holds the features in both models
    allows_handwritten_masks = True
    takes_ids = False
    other_shapes = ()  # of a sample, at which the models also run without the verifier

    def __init__(self, seed, mutation_index=None):
        self.seed, self.mutation_index, self.rng = seed, mutation_index, np.random.default_rng(seed)
        self.mutation_points, self.rule_stack = [], [RuleApplication()]
        self.reference, self.port, self.modules, self.converters = Reference(), Port(), {}, []
        self.one_to_one_layers = set()  # the port's layers whose input and output are those of a reference layer
        self.has_same_names, self.is_random = self.draw_bool(0.4), self.draw_bool(0.35)
        self.direct_call_index = None  # the index of the current call, while the models run without the verifier
        self.input_shape, self.inputs = None, None
        self.build_models()
        for name in self.rng.permutation(list(self.modules)):  # the definition order must not reveal the pairing
            self.port.add_module(name, self.modules[name])

    @property
    def mutation_point_count(self):
        return len(self.mutation_points)

    @property
    def injected_fault(self):
        return None if self.mutation_index is None else self.mutation_points[self.mutation_index]

    def run_verifier(self):
        return verify_model(self.reference, self.port, self.input_shape, inputs=self.inputs, seed=self.seed)

    def draw_bool(self, p=0.5):
        return self.rng.random() < p

    def choose_option(self, *options):
        return options[self.rng.integers(len(options))]

    def mutate_value(self, name, correct, faulty, causes=(), is_in_layer=False, is_specific=False):
        """Add a mutation point. Return `faulty` if it is the selected one, and otherwise `correct`."""
        self.mutation_points.append(MutationPoint(name, dict(causes), self.rule_stack[-1], is_in_layer, is_specific))
        return faulty if self.mutation_point_count - 1 == self.mutation_index else correct

    mutate_layer = functools.partialmethod(mutate_value, is_in_layer=True)
    mutate_specific = functools.partialmethod(mutate_value, is_specific=True)

    def mutate_setting(self, key, correct, faulty):
        causes = {"a layer's setting": {"key": key, "expected": correct, "actual": faulty}}
        return self.mutate_layer(key, correct, faulty, causes)

    def add_layers(self, link, module, is_one_to_one=True, **converters):
        """Register both layers. `converters[key](get)` computes a tensor of `module` from `get(link, name)` arrays."""
        name = "layer_" + "".join(self.rng.choice(list("abcdefghij"), 6))
        if link is not None:
            with self.reference.init_scope():
                setattr(self.reference, name, link)
        if module is not None:
            port_name = name if self.has_same_names else name[::-1]
            self.modules[port_name] = module
            self.rule_stack[-1].layers.append(port_name)
            if is_one_to_one and link is not None and type(link) is not chainer.Link:
                self.one_to_one_layers.add(port_name)
            self.converters += [(module, key.replace("__", "."), converter) for key, converter in converters.items()]
        return link, module

    def add_standard_layers(self, link, module, weight=lambda w: w):
        converters = {"weight": lambda get: weight(get(link, "W"))}
        if link.b is not None and module.bias is not None:
            converters["bias"] = lambda get: get(link, "b")
        module.weight.requires_grad_(self.mutate_layer("frozen", True, False, {"frozen": {}}))
        return self.add_layers(link, module, **converters)

    def get_shared_draws(self, key, kind, shape):
        """The random numbers that replace both models' draws when they run without the verifier."""
        return getattr(np.random.default_rng([self.direct_call_index, key]), kind)(shape)
