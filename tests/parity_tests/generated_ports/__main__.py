"""Verifies generated Flax or Keras ports, and prints one JSON line for each. KERAS_BACKEND selects Keras's backend."""

import argparse
import json
import sys
import warnings
from collections import Counter
from dataclasses import asdict

from generated_pairs.__main__ import parse_seeds

from .evaluation import evaluate_correct_pair, evaluate_mutant

EVALUATORS = {"correct": [evaluate_correct_pair], "mutants": [evaluate_mutant]}
EVALUATORS["both"] = [evaluate_correct_pair, evaluate_mutant]


def main():
    parser = argparse.ArgumentParser("python -m generated_ports", description=__doc__)
    parser.add_argument("framework", choices=("flax", "keras"))
    parser.add_argument("kind", choices=EVALUATORS)
    parser.add_argument("seeds", nargs="+", type=parse_seeds, help="a seed, or a half-open range such as 0:100")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    totals = Counter()
    for seed in (seed for seeds in arguments.seeds for seed in seeds):
        for evaluate in EVALUATORS[arguments.kind]:
            kind = "mutant" if evaluate is evaluate_mutant else "correct"
            if evaluation := evaluate(arguments.framework, seed):
                print(json.dumps(asdict(evaluation), ensure_ascii=False), flush=True)
            totals[f"{kind}: {evaluation.verdict if evaluation else 'not confirmed by the direct run'}"] += 1
    print(dict(sorted(totals.items())), file=sys.stderr)
    return bool(totals["correct: differs"] or totals["mutant: agrees"])


if __name__ == "__main__":
    sys.exit(main())
