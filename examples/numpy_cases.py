"""A port that is verified through case files. It needs only NumPy and safetensors: `python numpy_cases.py DIR`.

It implements the case kinds mix, mixfeat and sampler.
"""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file


def mix(x, gy, a, b, perm):
    a, b = (array.reshape((-1,) + (1,) * (x.ndim - 1)) for array in (a, b))
    return {"y": x + a * x + b * x[perm], "gx": gy + a * gy + (b * gy)[np.argsort(perm)]}


def mixfeat(x, gy, r, theta, perm):
    return mix(x, gy, r * np.cos(theta), r * np.sin(theta), perm)


def run_sampler(x, gy, sigma, calls, probe_columns):
    rng, batch_size = np.random.default_rng(0), len(x)
    results = []
    for _ in range(calls):
        r, theta = (
            rng.normal(0, sigma, batch_size).astype(x.dtype),
            rng.uniform(-np.pi, np.pi, batch_size).astype(x.dtype),
        )
        results.append(mixfeat(x, gy, r, theta, rng.permutation(batch_size)))
    return {key: np.stack([result[key] for result in results]) for key in ("y", "gx")} | {"y_inference": x}


def write_results(directory):
    functions_by_kind = {"mix": mix, "mixfeat": mixfeat, "sampler": run_sampler}
    for case in json.loads((directory / "cases.json").read_bytes())["cases"]:
        if case["kind"] in functions_by_kind:
            filename = f"{case['name']}.safetensors"
            results = functions_by_kind[case["kind"]](**load_file(directory / "inputs" / filename), **case["settings"])
            save_file(results, directory / "actual" / filename)


if __name__ == "__main__":
    write_results(Path(sys.argv[1]))
