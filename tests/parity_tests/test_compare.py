import json
from dataclasses import replace

import numpy as np
import pytest
from rich.console import Console

from parity_tests.comparison.arrays import compare_array_dicts, compare_arrays
from parity_tests.comparison.results import merge_results
from parity_tests.errors import CouldNotCheck
from parity_tests.report import Check, ParityError, Report, render_result

ONES = np.ones((2, 3))


def check_arrays(*args):
    return render_result(compare_arrays(*args))


@pytest.mark.parametrize(
    ("actual", "expected", "tolerance", "detail"),
    [
        (ONES + 1e-9 * (np.arange(6) == 5).reshape(2, 3), ONES, 1e-10, "element [1, 2] is 1.000000001, expected 1.0"),
        (ONES * np.nan, ONES * np.nan, 1, "is nan"),
        (ONES * np.inf, ONES * np.inf, 1, "is inf"),
        (ONES, ONES, np.nan, "± nan"),
        (ONES, ONES, np.inf, "± inf"),
        (ONES[:1], ONES, 1, "shape"),
        (ONES.astype("f"), ONES, 1, "dtype"),
        (None, ONES, 1, "missing"),
        (ONES[:0], ONES[:0], 1, "no elements"),
    ],
)
def test_invalid_or_mismatched_arrays_differ(actual, expected, tolerance, detail):
    check = check_arrays("y", actual, expected, tolerance)
    assert check.status == "differs" and detail in check.detail
    assert (
        json.loads(Report("port", "reference", [check]).to_json(), parse_constant=pytest.fail)["verdict"] == "differs"
    )


def test_unmatched_key_and_empty_comparison_differ():
    assert compare_array_dicts("state", {"a": ONES}, {"a": ONES}).count == 6
    assert render_result(compare_array_dicts("state", {"a": ONES}, {"a": ONES, "b": ONES})).detail == "b is missing"
    assert (
        render_result(compare_array_dicts("state", {"a": ONES, "b": ONES}, {"a": ONES})).detail
        == "b is not in the reference"
    )
    assert merge_results("state", []).status == "differs"


def test_require_raises_unless_report_agrees():
    with pytest.raises(CouldNotCheck):
        Report("port", "reference", [Check("y", "skipped")]).require()
    with pytest.raises(ParityError, match="Likely cause: unknown"):
        Report("port", "reference", [check_arrays("y", 1.0, 2.0)]).require()


def test_unchecked_result_prevents_agreement():
    agreeing = check_arrays("y", ONES, ONES)
    with pytest.raises(CouldNotCheck, match="state: it is hidden") as caught:
        Report("port", "reference", [agreeing, Check("state", "unchecked", detail="it is hidden")]).require()
    assert caught.value.report.verdict == "could not check"
    assert Report("port", "reference", [Check("state", "unchecked"), check_arrays("y", 1.0, 2.0)]).verdict == "differs"


def test_verdict_line_lists_skipped_checks():
    report = Report("port", "reference", [check_arrays("y", ONES, ONES), Check("inference", "skipped")])
    assert report.format_verdict() == "port: agrees. Does not apply: inference. Reference: reference."


def test_table_groups_by_topic_and_shows_tolerances():
    checks = [
        replace(check_arrays("y", ONES + 0.25, ONES, 0.5), topic="Mixing"),
        replace(check_arrays("z", ONES, ONES), topic="Layers"),
    ]
    console = Console(record=True, width=100)
    Report("port", "reference", checks).show(console)
    rows = [line.split() for line in console.export_text().splitlines()]
    assert rows[1:5] == [["Mixing"], ["y", "6", "0.25", "0.5", "agrees"], ["Layers"], ["z", "6", "0", "0", "agrees"]]


def test_removed_numpy_aliases_are_visible_only_to_chainer():
    pytest.importorskip("chainer_ref")
    assert not any(hasattr(np, name) for name in ("float", "int", "asscalar", "sctypes"))
    assert eval("numpy.asscalar(numpy.ones(1))", {"__name__": "chainer.training", "numpy": np}) == 1
