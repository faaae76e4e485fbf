"""Chainer's update rules and ND-Adam in NumPy, with a switch for each fault in diagnosis/optimizers.py.

With no fault enabled, this module replaces the reference when Chainer is not installed.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity_tests.backends.recording import Case
from parity_tests.comparison.arrays import Arrays


@dataclass
class _UpdateRule:
    """One parameter's optimiser state. `apply_<rule>(p, g, lr)` returns the parameter's value after one update."""

    settings: Mapping[str, Any]
    faults: Collection[str]
    state: dict[str, Any] = field(default_factory=dict)

    def apply_sgd(self, p: np.ndarray, g: np.ndarray, lr: float) -> np.ndarray:
        return p - lr * g

    def apply_momentumsgd(self, p: np.ndarray, g: np.ndarray, lr: float) -> np.ndarray:
        return p + self._update_velocity(g, lr)

    def apply_nesterov(self, p: np.ndarray, g: np.ndarray, lr: float) -> np.ndarray:
        mu, previous_v = self.settings["momentum"], self.state.get("v", 0.0)
        v = self._update_velocity(g, lr)
        if "classical" in self.faults:
            return p + v
        if "pytorch" in self.faults:
            return p + mu * v - lr * g
        factor = mu if "mu once" in self.faults else mu**2
        return p + factor * (previous_v if "old v" in self.faults else v) - (1 + mu) * lr * g

    def apply_adagrad(self, p: np.ndarray, g: np.ndarray, lr: float) -> np.ndarray:
        self.state["h"] = self.state.get("h", 0.0) + g * g
        return p - lr * g / self._compute_denominator(self.state["h"])

    def apply_rmsprop(self, p: np.ndarray, g: np.ndarray, lr: float) -> np.ndarray:
        return p - lr * g / self._compute_denominator(
            self._update_moving_average("square", g * g, self.settings["alpha"])
        )

    def apply_rmspropgraves(self, p: np.ndarray, g: np.ndarray, lr: float) -> np.ndarray:
        alpha, eps = self.settings["alpha"], self.settings["eps"]
        variance = self._update_moving_average("square", g * g, alpha)
        if "not centred" not in self.faults:
            variance = variance - self._update_moving_average("mean", g, alpha) ** 2
        denominator = np.sqrt(variance) + eps if "eps outside root" in self.faults else np.sqrt(variance + eps)
        return p + self._update_velocity(g / denominator, lr)

    def apply_adam(
        self, p: np.ndarray, g: np.ndarray, lr: float, squared_gradient: np.ndarray | None = None
    ) -> np.ndarray:
        beta1, beta2 = self.settings["beta1"], self.settings["beta2"]
        t = self.state["t"] = self.state.get("t", 0) + 1
        m, v = (
            self._update_moving_average("m", g, beta1),
            self._update_moving_average("v", g * g if squared_gradient is None else squared_gradient, beta2),
        )
        if self.settings.get("amsgrad"):
            v = self.state["max_v"] = np.maximum(self.state.get("max_v", 0.0), v)
        m_correction, v_correction = (
            (1, 1) if "no correction" in self.faults else (1 - beta1**t, math.sqrt(1 - beta2**t))
        )
        return p - lr * v_correction / m_correction * m / self._compute_denominator(
            v, v_correction if "eps corrected" in self.faults else 1
        )

    def apply_ndadam(self, w: np.ndarray, g: np.ndarray, lr: float) -> np.ndarray:
        def compute_filter_dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
            axes = tuple(range(0 if "whole tensor" in faults else 1, w.ndim))
            return (first * second).sum(axes, keepdims=True)

        faults = self.faults
        if not _is_filter(w, faults):
            return self.apply_adam(w, g, lr)
        if "norm first" in faults:
            w = w / np.sqrt(compute_filter_dots(w, w))
        if "no projection" not in faults:
            g = g - compute_filter_dots(g, w) * w / (compute_filter_dots(w, w) if "divided" in faults else 1)
        squared_norm = compute_filter_dots(g, g) / (w[0].size if "mean square" in faults else 1)
        w = self.apply_adam(w, g, lr, None if "elementwise" in faults else squared_norm)
        return w if "no norm" in faults else w / np.sqrt(compute_filter_dots(w, w))

    def _update_velocity(self, g: np.ndarray, lr: float) -> np.ndarray:
        mu = self.settings["momentum"]
        gradient_scale, velocity_scale = (1, lr) if "lr outside" in self.faults or "pytorch" in self.faults else (lr, 1)
        self.state["v"] = mu * self.state.get("v", 0.0) - gradient_scale * g * (
            1 - mu if "dampened" in self.faults else 1
        )
        return velocity_scale * self.state["v"]

    def _update_moving_average(self, key: str, value: np.ndarray, decay: float) -> np.ndarray:
        self.state[key] = decay * self.state.get(key, 0.0) + (1 - decay) * value
        return self.state[key]

    def _compute_denominator(self, second_moment: np.ndarray, eps_factor: float = 1) -> np.ndarray:
        eps = self.settings["eps"] * eps_factor
        eps_in_root = eps if "eps in root" in self.faults or "eps twice" in self.faults else 0
        return np.sqrt(second_moment + eps_in_root) + (0 if "eps in root" in self.faults else eps)


RULES = ("sgd", "momentumsgd", "nesterov", "adagrad", "rmsprop", "rmspropgraves", "adam", "ndadam")


def compute_trajectory(case: Case, faults: Collection[str] = (), skip_missing: bool = False) -> Arrays:
    """Return each parameter's value after every step of the rule `case.kind`, stacked along axis 0.

    A NaN gradient stands for a missing one: it counts as zero or, with `skip_missing`, skips the update.
    """
    settings, names = case.settings, case.parameter_names
    learning_rates = settings["lr"]
    rules = {name: _UpdateRule(settings, faults) for name in names}
    history = {name: [case.inputs[name].astype(np.float64)] for name in names}
    is_decoupled = "decoupled" in faults or (settings.get("decay is decoupled") and "coupled" not in faults)
    clips_first = "clip first" in faults
    for step, scheduled_lr in enumerate(learning_rates):
        previous_lr = learning_rates[max(step - 1, 0)]
        lr = previous_lr if "late rate" in faults else scheduled_lr
        if "fixed rate" in faults:
            lr = learning_rates[0]
        raw_gradients = {name: case.inputs[f"grad.{name}"][step].astype(np.float64) for name in names}
        decay_terms = {name: _get_decay_rate(case, name, faults) * history[name][-1] for name in names}
        coupled_decay = {name: 0.0 if is_decoupled else decay_terms[name] for name in names}
        gradients = {
            name: np.nan_to_num(raw_gradients[name]) + (0 if clips_first else coupled_decay[name]) for name in names
        }
        threshold = settings.get("clip")
        if "clip each" in faults:
            clip_factors = {name: _compute_clip_factor({name: gradients[name]}, threshold, faults) for name in names}
        else:
            clip_factors = dict.fromkeys(names, _compute_clip_factor(gradients, threshold, faults))
        gradients = {
            name: clip_factors[name] * gradients[name] + (coupled_decay[name] if clips_first else 0) for name in names
        }
        for name, rule in rules.items():
            p = history[name][-1]
            if "no state" in faults or ("reset" in faults and scheduled_lr != previous_lr):
                rule.state.clear()
            if not (skip_missing and np.isnan(raw_gradients[name]).any()):
                decoupled_decay = decay_terms[name] * (lr if "decoupled" in faults else 1) if is_decoupled else 0
                p = getattr(rule, f"apply_{case.kind}")(p - decoupled_decay, gradients[name], lr)
            history[name].append(p)
    return {name: np.stack(values[1:]) for name, values in history.items()}


def _is_filter(w: np.ndarray, faults: Collection[str]) -> bool:
    return "adam" not in faults and w.ndim > (2 if "linear as vector" in faults else 1)


def _get_decay_rate(case: Case, name: str, faults: Collection[str]) -> float:
    p = case.inputs[name]
    is_exempt_by_fault = {
        "no decay": True,
        "vectors spared": p.ndim == 1,
        "biases spared": name.endswith("bias"),
        "bn spared": name.startswith("bn"),
    }
    if any(is_exempt_by_fault.get(fault) for fault in faults):
        return 0.0
    if case.kind == "ndadam" and _is_filter(p, faults) and "filters decay" not in faults:
        return 0.0
    return case.settings.get("weight_decay", 0.0) * (2 if "double decay" in faults else 1)


def _compute_clip_factor(gradients: Arrays, threshold: float | None, faults: Collection[str]) -> float:
    if threshold is None or "no clipping" in faults:
        return 1.0
    norm = math.sqrt(sum(float((g * g).sum()) for g in gradients.values()))
    return min(1.0, threshold / ((norm + 1e-6 if "clip eps" in faults else norm) or threshold))
