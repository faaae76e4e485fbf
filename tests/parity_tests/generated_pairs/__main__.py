"""Verifies generated pairs, and prints one JSON line for each. The totals go to stderr."""

import argparse
import json
import sys
import warnings
from collections import Counter
from dataclasses import asdict

from .evaluation import evaluate_correct_pair, evaluate_mutant

EVALUATORS = {"correct": [evaluate_correct_pair], "mutants": [evaluate_mutant]}
EVALUATORS["both"] = [evaluate_correct_pair, evaluate_mutant]


def parse_seeds(text):
    start, _, stop = text.partition(":")
    return range(int(start), int(stop or int(start) + 1))


def main():
    parser = argparse.ArgumentParser("python -m generated_pairs", description=__doc__)
    parser.add_argument("kind", choices=EVALUATORS)
    parser.add_argument("seeds", nargs="+", type=parse_seeds, help="a seed, or a half-open range such as 0:100")
    parser.add_argument("--explain", action="store_true", help="also print each explanation as text, to stderr")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    totals = Counter()
    for seed in (seed for seeds in arguments.seeds for seed in seeds):
        for evaluation in filter(None, (evaluate(seed) for evaluate in EVALUATORS[arguments.kind])):
            fields = {"is_false": evaluation.is_false, **asdict(evaluation)}
            print(json.dumps(fields, ensure_ascii=False), flush=True)
            if arguments.explain:
                print(evaluation.explanation, file=sys.stderr)
            totals[f"{'mutant' if evaluation.fault else 'correct'}: {evaluation.verdict}"] += 1
            totals.update(key for key, value in fields.items() if value and key.startswith(("is_", "true_", "false_")))
    print(dict(sorted(totals.items())), file=sys.stderr)
    return bool(totals["is_false"])


if __name__ == "__main__":
    sys.exit(main())
