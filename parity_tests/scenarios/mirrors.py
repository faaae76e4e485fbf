"""Builds and runs one of our layers, blocks or networks identically in both mirrors, for the parity suite."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from parity_tests.backends.base import Backend
from parity_tests.comparison.arrays import Arrays, compare_array_dicts
from parity_tests.comparison.results import Result, merge_results
from parity_tests.comparison.tolerances import compute_rounding_tolerances


@dataclass(frozen=True)
class Mirrored:
    """`build` constructs the module from a mirror package. `seed` determines its weights, inputs and draws."""

    build: Callable[[Any], Any]
    input_shapes: Sequence[tuple[int, ...]]
    seed: int

    def create_module(self, backend: Backend, dtype: str) -> Any:
        """BatchNorm's parameters and statistics are randomised too, since their initial 0 and 1 hide faults."""
        module = backend.mirror.place(self.build(backend.mirror), dtype, backend.device)
        rng = np.random.default_rng((self.seed, 0))
        state = {}
        for name, array in sorted(backend.mirror.get_state(module).items()):
            if array.ndim > 1:
                values = rng.normal(0, np.sqrt(2 / array[0].size), array.shape)
            elif name.endswith(("weight", "running_var")):
                values = rng.uniform(0.5, 1.5, array.shape)
            else:
                values = rng.normal(0, 0.5, array.shape)
            state[name] = values.astype(np.float32)
        backend.mirror.set_state(module, state)
        backend.mirror.set_source(module, np.random.default_rng((self.seed, 1)))
        return module

    def sample_normal(self, key: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        """The values are the same in float32 and float64."""
        return np.random.default_rng((self.seed, 2, key)).standard_normal(shape, np.float32).astype(dtype)

    def get_training_function(self, backend: Backend, module: Any) -> Callable[..., Any]:
        """A whole network is called through its loss, which mixup requires."""
        if not isinstance(module, backend.mirror.Network):
            return module
        labels = np.random.default_rng((self.seed, 3)).integers(10, size=self.input_shapes[0][0])
        return lambda x: module.loss(x, backend.to_device(labels), 1e-3)[0]

    def compute_results(self, backend: Backend, dtype: str, jitter: int = 0) -> dict[str, Arrays]:
        """A non-zero `jitter` moves each input by one ulp, which gives another sample of the rounding errors."""
        module = self.create_module(backend, dtype)
        inputs = [self.sample_normal(key, shape, dtype) for key, shape in enumerate(self.input_shapes, 1)]
        if jitter:
            inputs = [np.nextafter(x, x + self.sample_normal(100 + jitter, x.shape, dtype)) for x in inputs]
        y, backward = backend.run_training(self.get_training_function(backend, module), inputs)
        input_gradients = backward(self.sample_normal(0, y.shape, dtype))
        return {
            "output": {"in training": y, "at inference": backend.run_inference(module, inputs)},
            "gradient": {f"of input {i}": gx for i, gx in enumerate(input_gradients)}
            | backend.mirror.get_gradients(module),
            "state": backend.mirror.get_state(module),
        }

    def compare_results(self, reference: Backend, port: Backend, dtype: str, trials: int = 1) -> Result:
        """Compare outputs, gradients and state. Use several `trials` where few elements could be accurate by chance.

        In float32 the reference uses the port's ReLU masks, since rounding may give an input near 0 either sign.
        """
        masks: list[np.ndarray] = []
        with port.record_relu_masks(masks):
            actual = self.compute_results(port, dtype)
        with reference.replay_relu_masks(masks * trials):
            float32_runs = [self.compute_results(reference, "float32", jitter) for jitter in range(trials)]
        if dtype == "float64":  # no input of a ReLU is within float64's rounding of 0
            expected = float64_run = self.compute_results(reference, dtype)
        else:
            with reference.replay_relu_masks(masks):
                expected, float64_run = float32_runs[0], self.compute_results(reference, "float64")
        results = []
        for group in expected:
            if expected[group] or actual[group]:
                tolerances = compute_rounding_tolerances(
                    [run[group] for run in float32_runs], float64_run[group], dtype
                )
                results.append(compare_array_dicts(group, actual[group], expected[group], tolerances))
        return merge_results("the", results)  # a failure reads "the output in training ..."

    def train(
        self, backend: Backend, optimizer_name: str, rates: Sequence[float], decay: float
    ) -> tuple[np.ndarray, Arrays]:
        """Take a float64 step at each rate, on new inputs. Return each step's output, and the final state."""
        model = self.create_module(backend, "float64")
        optimizer, outputs = backend.create_optimizer(optimizer_name, model, decay), []
        for step, lr in enumerate(rates):
            x = self.sample_normal(2 * step, self.input_shapes[0], "float64")
            y, backward = backend.run_training(self.get_training_function(backend, model), [x])
            backward(self.sample_normal(2 * step + 1, y.shape, "float64") if y.ndim else np.ones(()))
            backend.run_optimizer_step(model, optimizer, lr)
            outputs.append(y)
        return np.array(outputs), backend.mirror.get_state(model, optimizer)
