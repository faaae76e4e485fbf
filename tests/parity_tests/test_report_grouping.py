"""The printed report groups failures by cause. Its data keeps every row."""

import json

from rich.console import Console

from parity_tests.report import Check, Report

EPS_CAUSE = "eps is 1e-5"


def create_failures(prefix, count, cause):
    return [Check(f"{prefix}{index}", "differs", detail="is 1", cause=cause) for index in range(count)]


def test_explanation_leads_with_each_cause_once():
    first, *others = create_failures("bn", 53, EPS_CAUSE)
    consequences = create_failures("model", 2, "it follows from the differences above")
    report = Report("port", "reference", [first, *create_failures("conv", 2, "stride"), *others, *consequences])
    assert report.explain().splitlines() == [
        f"Likely cause: {EPS_CAUSE}",
        "  bn0: is 1",
        "  and 52 more, from bn1 to bn52",
        "Likely cause: stride",
        "  conv0: is 1",
        "  conv1: is 1",
        "As a result, these differ too: model0; model1",
    ]


def test_failures_of_unknown_cause_are_all_printed():
    assert len(Report("port", "reference", create_failures("bn", 5, None)).explain().splitlines()) == 6


def test_table_has_one_row_for_a_repeated_cause_and_json_has_all():
    report, console = Report("port", "reference", create_failures("bn", 53, EPS_CAUSE)), Console(record=True, width=100)
    report.show(console)
    lines = console.export_text().splitlines()
    assert len(lines) == 6 and "bn0 (and 52 more with this cause)" in lines[1]
    assert [check["cause"] for check in json.loads(report.to_json())["checks"]] == [EPS_CAUSE] * 53
