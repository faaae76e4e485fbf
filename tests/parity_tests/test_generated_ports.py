"""Generated Flax and Keras ports: no correct one differs, nearly all agree, and no mutant agrees."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

pytest.importorskip("chainer")

from generated_ports.evaluation import evaluate_correct_pair, evaluate_mutant

from parity_tests.backends.patching.keras_default import replace_missing_tensorflow

pytestmark = pytest.mark.filterwarnings("ignore")
FIRST_HELD_OUT_SEED = 200_000  # the verifier was developed on lower seeds


def count_verdicts(framework, keras_backend, seeds):
    """Return the counts for the correct ports and for the mutants. Keras has one backend in each process."""
    process = subprocess.run(
        [sys.executable, "-m", "generated_ports", framework, "both", *seeds],
        cwd=Path(__file__).parent,
        env=os.environ | {"KERAS_BACKEND": keras_backend, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    evaluations = [json.loads(line) for line in process.stdout.splitlines()]
    return [Counter(e["verdict"] for e in evaluations if bool(e["fault"]) == is_mutant) for is_mutant in (False, True)]


@pytest.mark.parametrize(("framework", "seed"), [("flax", 4), ("flax", 13), ("keras", 6), ("keras", 13)])
def test_generated_port_agrees_and_its_mutant_differs(framework, seed):
    with replace_missing_tensorflow():
        pytest.importorskip(framework)
    assert evaluate_correct_pair(framework, seed).verdict == "agrees"
    assert evaluate_mutant(framework, seed).verdict == "differs"


@pytest.mark.full
@pytest.mark.parametrize(
    ("framework", "keras_backend", "offset", "count"),
    [("flax", "jax", 0, 305), ("keras", "torch", 0, 155), ("keras", "jax", 155, 150)],
)
def test_many_generated_ports_get_true_verdicts(framework, keras_backend, offset, count):
    first_seed = FIRST_HELD_OUT_SEED + offset
    correct, mutants = count_verdicts(framework, keras_backend, [f"{first_seed}:{first_seed + count}"])
    assert correct["agrees"] >= 0.95 * count and not correct["differs"]
    assert mutants["differs"] >= 0.9 * count and not mutants["agrees"]
