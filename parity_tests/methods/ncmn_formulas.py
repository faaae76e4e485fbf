"""An independent implementation of MN and NCMN with a switch for each known fault, for diagnosing a port."""

from collections.abc import Collection
from typing import Any

from parity_tests.backends.recording import Case
from parity_tests.comparison.arrays import Arrays

# The passes that update a BatchNorm's running statistics, in order, by the second word of a fault's name.
_PASSES = {
    "clean": ("clean",),
    "noisy": ("noisy",),
    "both": ("clean", "noisy"),
    "reversed": ("noisy", "clean"),
    "never": (),
}


def compute_ncmn_results(case: Case, faults: Collection[str] = ()) -> Arrays:
    """Compute the results of `case` in float64, with `faults` injected."""
    import torch  # for autograd; imported lazily because it is needed only after a port has failed

    with torch.enable_grad():
        return _FaultInjector(torch, case, faults).compute_results()


class _FaultInjector:
    def __init__(self, torch: Any, case: Case, faults: Collection[str]) -> None:
        self.torch, self.case, self.faults = torch, case, faults
        inputs = case.cast_inputs("float64")
        self.tensors = {name: torch.tensor(array, requires_grad=True) for name, array in inputs.items()}
        # Each BatchNorm's input, by (layer suffix, "clean" or "noisy").
        self.norm_inputs: dict[tuple[str, str], Any] = {}

    def compute_results(self) -> Arrays:
        tensors = self.tensors
        forward = {"mn": self._run_mn, "ncmn0": self._run_ncmn0}.get(self.case.kind, self._run_two_passes)
        y = forward()
        y.backward(tensors["gy"].detach())
        outputs = {"y": y, "gx": tensors["x"].grad, "y_inference": self._run_inference()}
        for key in self.case.expected:
            if key.startswith("grad."):
                parameter = tensors[key.removeprefix("grad.")]
                outputs[key] = 0 * parameter if parameter.grad is None else parameter.grad
            elif "running_" in key:
                outputs[key] = self._compute_running_statistic(*key.split("."))
        return {key: tensor.detach().numpy() for key, tensor in outputs.items()}

    def _get_noise(self, layer: str = "") -> Any:
        if "no noise" in self.faults or (layer == "2" and "first only" in self.faults):
            return 1.0
        reuses_u1 = (
            layer == "2" and "same noise" in self.faults and self.tensors["u1"].shape == self.tensors["u2"].shape
        )
        u = self.tensors["u1" if reuses_u1 else f"u{layer}"][..., None, None]
        return u + ("as v" in self.faults)  # a port that reads u as v multiplies by 1 + u

    def _truncate_gradient(self, clean: Any, noisy: Any) -> Any:
        if "not truncated" in self.faults:
            return noisy
        if "leaks" in self.faults:
            return clean + (noisy - clean.detach())
        return clean + (noisy - clean).detach()

    def _run_mn(self) -> Any:
        x = self.tensors["x"]
        noisy = x * self._get_noise()
        return self._truncate_gradient(x, noisy) if "truncated" in self.faults else noisy

    def _run_ncmn0(self) -> Any:
        x, u = self.tensors["x"], self._get_noise()
        self.norm_inputs["", "clean"] = self.norm_inputs["", "noisy"] = x * u if "before bn" in self.faults else x
        z = self._apply_batch_statistics(x, x)
        if "after shift" in self.faults:
            return self._truncate_gradient(self._apply_affine("", z), u * self._apply_affine("", z))
        noisy = self._apply_batch_statistics(x * u, x * u) if "before bn" in self.faults else u * z
        return self._combine_passes("", z, noisy)

    def _run_two_passes(self) -> Any:
        clean = noisy = self.tensors["x"]
        for layer in self._layer_suffixes:
            if layer == "2":
                if "each layer" in self.faults:
                    clean = noisy = self._truncate_gradient(clean, noisy)
                clean, noisy = (self._apply_affine("1", z).relu() for z in (clean, noisy))
            clean, u = self._apply_conv(layer, clean), self._get_noise(layer)
            is_noise_after_conv = "after conv" in self.faults and clean.shape[1] == noisy.shape[1]
            noisy = u * self._apply_conv(layer, noisy) if is_noise_after_conv else self._apply_conv(layer, u * noisy)
            self.norm_inputs[layer, "clean"], self.norm_inputs[layer, "noisy"] = clean, noisy
            # The tensors whose batch statistics normalise the clean and the noisy pass.
            sources_by_fault = {
                "shared": (clean, clean),
                "shared noisy": (noisy, noisy),
                "joint": (self.torch.cat([clean, noisy]),) * 2,
            }
            clean_source, noisy_source = next(
                (sources_by_fault[fault] for fault in self.faults if fault in sources_by_fault), (clean, noisy)
            )
            if "joint" in self.faults:
                self.norm_inputs[layer, "clean"] = self.norm_inputs[layer, "noisy"] = clean_source
            clean = self._apply_batch_statistics(clean, clean_source)
            if "running" in self.faults:
                noisy = self._apply_running_statistics(layer, noisy)
            else:
                noisy = self._apply_batch_statistics(noisy, noisy_source)
        return self._combine_passes(self._layer_suffixes[-1], clean, noisy)

    def _combine_passes(self, layer: str, clean: Any, noisy: Any) -> Any:
        if "scale inside" in self.faults:
            return self._truncate_gradient(self._apply_affine(layer, clean), self._apply_affine(layer, noisy))
        return self._apply_affine(layer, self._truncate_gradient(clean, noisy))

    def _run_inference(self) -> Any:
        def apply_noise(h: Any, layer: str) -> Any:
            return h * self._get_noise(layer) if "noise at inference" in self.faults else h

        h = self.tensors["x"]
        if self.case.kind == "mn":
            return apply_noise(h, "")
        for layer in self._layer_suffixes:
            if self.case.kind != "ncmn0":
                h = self._apply_conv(layer, apply_noise(h.relu() if layer == "2" else h, layer))
            if "inference by batch" in self.faults:
                h = self._apply_batch_statistics(h, h)
            else:
                h = self._apply_running_statistics(layer, h)
            h = self._apply_affine(layer, apply_noise(h, layer) if self.case.kind == "ncmn0" else h)
        return h

    @property
    def _layer_suffixes(self) -> tuple[str, ...]:
        """The suffix of each layer's tensor names: "1" and "2" in NCMN-2, and "" for a single layer."""
        return {"mn": (), "ncmn2": ("1", "2")}.get(self.case.kind, ("",))

    def _apply_conv(self, layer: str, x: Any) -> Any:
        stride = 1 if layer == "2" else self.case.settings["stride"]
        return self.torch.conv2d(x, self.tensors[f"conv{layer}.weight"], None, stride, 1)

    def _apply_batch_statistics(self, h: Any, statistics_source: Any) -> Any:
        statistics_source = statistics_source.detach() if "constant statistics" in self.faults else statistics_source
        variance, mean = self.torch.var_mean(statistics_source, (0, 2, 3), correction=0, keepdim=True)
        return (h - mean) / (variance + self.case.settings["eps"]).sqrt()

    def _apply_running_statistics(self, layer: str, h: Any) -> Any:
        mean, variance = (self.tensors[f"bn{layer}.running_{name}"][:, None, None] for name in ("mean", "var"))
        return (h - mean) / (variance + self.case.settings["eps"]).sqrt()

    def _apply_affine(self, layer: str, z: Any) -> Any:
        if f"bn{layer}.weight" in self.tensors and "no scale" not in self.faults:
            z = z * self.tensors[f"bn{layer}.weight"][:, None, None]
        return z + self.tensors[f"bn{layer}.bias"][:, None, None]

    def _compute_running_statistic(self, norm_name: str, statistic_name: str) -> Any:
        layer = norm_name.removeprefix("bn")
        value = self.tensors[f"{norm_name}.{statistic_name}"]
        decay = self.case.settings["decay"]
        position, correct_passes = ("middle", _PASSES["both"]) if layer == "1" else ("last", _PASSES["noisy"])
        faulty_passes = (passes for key, passes in _PASSES.items() if f"{position} {key}" in self.faults)
        for pass_name in next(faulty_passes, correct_passes):
            variance, mean = self.torch.var_mean(
                self.norm_inputs[layer, pass_name], (0, 2, 3), correction=int("biased" not in self.faults)
            )
            value = decay * value + (1 - decay) * (mean if statistic_name == "running_mean" else variance)
        return value
