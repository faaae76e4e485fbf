"""A report's means, intervals, verdicts, marks and grouping of rows, on runs with prescribed results."""

import json
import math
import shutil

import pytest
from scipy import stats
from sweep_helpers import read_report_csv, run_mixfeat, write_fake_run, write_fake_sweep

from cifar_runs.experiments.plan import Selection
from cifar_runs.report.collect import collect_results
from cifar_runs.report.tables import build_results_table
from cifar_runs.training.options import resolve_settings

ERRORS = {"vanilla": [7.3, 7.6, 7.1, 7.5, 7.4], "mixfeat": [6.4, 6.9, 6.3, 6.5, 6.8]}
METHOD_PAIR = {"dataset": ["cifar10"], "method": ["vanilla", "mixfeat"]}


@pytest.fixture(autouse=True)
def disable_figures(monkeypatch):
    monkeypatch.setattr("cifar_runs.report.writing.render_figures", lambda *_: [])


def get_default_error(settings):
    return ERRORS[settings.method][settings.seed]


def run_report(out):
    result = run_mixfeat("report", out)
    assert result.exit_code == 0, result.output
    return read_report_csv(out), result.output


def report_table2(out, error_of=get_default_error, seeds=None, framework="torch", **changes):
    write_fake_sweep(out, "table2", error_of, Selection(METHOD_PAIR, changes, seeds), framework)
    return run_report(out)


def get_interval(row, name):
    return float(row[f"{name}_low"]), float(row[f"{name}_high"])


def test_mean_and_intervals_match_scipy(tmp_path):
    (_, row), output = report_table2(tmp_path)
    errors = ERRORS["mixfeat"]
    assert (float(row["test_error"]), float(row["standard_error"])) == pytest.approx((6.58, stats.sem(errors)))
    assert get_interval(row, "gain") == pytest.approx(stats.ttest_rel(ERRORS["vanilla"], errors).confidence_interval())
    paper = [6.54 + step * 0.24 * math.sqrt(2) for step in range(-2, 3)]  # five values with the paper's mean and ±
    assert stats.sem(paper) == pytest.approx(0.24)
    expected = stats.ttest_ind(errors, paper, equal_var=False).confidence_interval()
    assert get_interval(row, "ours_minus_paper") == pytest.approx(expected)
    line = "MixFeat 6.58 ± 0.12 5 6.54 ± 0.24 +0.04 [−0.62, +0.70] consistent (fp32) +0.80 [+0.60, +1.00] +0.79"
    assert line in " ".join(output.split())


@pytest.mark.parametrize(("shift", "verdict"), [(-0.71, "lower error"), (-0.68, "consistent"), (0.63, "higher error")])
def test_verdict_changes_when_the_interval_excludes_zero(tmp_path, shift, verdict):
    assert report_table2(tmp_path, lambda settings: get_default_error(settings) + shift)[0][1]["verdict"] == verdict


@pytest.mark.parametrize(
    ("options", "verdict", "marks"),
    [
        ({"epochs": 298}, "none: shortened", "shortened"),
        ({"train_size": 49_000}, "none: shortened", "shortened"),
        ({"test_size": 9_999}, "none: shortened", "shortened"),
        ({"epochs": 400}, "none: other settings", "lengthened"),
        ({"epochs": 600, "train_size": 25_000}, "none: other settings", ""),
        ({"batch_size": 64}, "none: other settings", "own batch size"),
        ({"seeds": [0]}, "none: one run", ""),
        (
            {"error_of": lambda settings: {"error": get_default_error(settings), "official": False}},
            "none: not the official data",
            "not the official data",
        ),
        (
            {"error_of": lambda settings: {"error": get_default_error(settings), "frameworks": ("chainer", "torch")}},
            "consistent",
            "mixed frameworks",
        ),
        ({"precision": "bf16"}, "consistent", "bf16"),
        ({"train_size": 50_000, "test_size": 10_000, "eval_every": 10}, "consistent", ""),
    ],
)
def test_protocol_deviations_set_verdict_and_marks_in_every_format(tmp_path, options, verdict, marks):
    (_, row), output = report_table2(tmp_path, **options)
    assert (row["verdict"], row["marks"], row["paper_error"]) == (verdict, marks, "6.54")
    for text in (
        output,
        *((tmp_path / f"report/report.{extension}").read_text("utf-8") for extension in ("html", "md", "tex")),
    ):
        assert verdict in text
        assert not marks or f"All runs: {marks}." in text


@pytest.mark.parametrize(
    ("name", "expected_text"), [("table3", " 6.54 "), ("ncmn-table2", " 3.00 ± 0.05† "), ("ncmn-table3", " 2.78 ")]
)
def test_published_value_without_standard_error_gets_no_verdict(tmp_path, name, expected_text):
    write_fake_sweep(
        tmp_path, name, lambda settings: 5 + settings.seed - (settings.method != "vanilla"), Selection(seeds=[0, 1])
    )
    rows, output = run_report(tmp_path)
    assert {(row["verdict"], row["ours_minus_paper_low"]) for row in rows} == {
        ("none: no published standard error", "")
    }
    assert expected_text in output
    assert {row["gain"] for row in rows if row["method"] != "vanilla"} == {
        "1"
    }  # also with NCMN's per-method lr and decay


def test_runs_excluded_from_the_mean_are_listed(tmp_path):
    states = {0: {"error": 50, "epochs": 7, "diverged": True}, 1: {"error": 50, "epochs": 299}, 2: None}
    (vanilla, mixfeat_row), output = report_table2(
        tmp_path,
        lambda settings: (
            states.get(settings.seed, get_default_error(settings))
            if settings.method == "vanilla"
            else get_default_error(settings)
        ),
    )
    assert (vanilla["test_error"], vanilla["verdict"]) == ("7.45", "none: runs are missing")
    assert vanilla["missing"] == "1 diverged; 1 unfinished; 1 not started"
    expected = stats.ttest_ind(ERRORS["vanilla"][3:], ERRORS["mixfeat"], equal_var=False).confidence_interval()
    assert (get_interval(mixfeat_row, "gain"), mixfeat_row["gain_interval"]) == (pytest.approx(expected), "Welch")
    assert all(text in output for text in ("2 of 5", "1 diverged in vanilla", "not finite in epoch 7", "‡"))


def test_framework_difference_has_a_paired_interval(tmp_path):
    reference = [6.5, 6.7, 6.4, 6.9, 6.6]
    report_table2(
        tmp_path,
        lambda settings: reference[settings.seed] if settings.method == "mixfeat" else None,
        framework="chainer",
    )
    rows, output = report_table2(tmp_path)
    [row] = [row for row in rows if row["torch_minus_chainer"]]
    expected = stats.ttest_rel(ERRORS["mixfeat"], reference).confidence_interval()
    assert get_interval(row, "torch_minus_chainer") == pytest.approx(expected)
    assert "MixFeat 6.62 ± 0.09 5 6.58 ± 0.12 5 −0.04" in " ".join(output.split())


def test_standalone_runs_are_grouped_by_settings_and_compared_with_the_paper(tmp_path):
    for seed, error in enumerate(ERRORS["mixfeat"]):
        write_fake_run(tmp_path / f"a/{seed}", resolve_settings(seed=seed), error)
    shutil.copytree(tmp_path / "a/0", tmp_path / "a/copy")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    other_options = [
        {"sigma": 0.3},
        {"lr": 0.1},
        {"epochs": 9},
        {"precision": "bf16"},
        {"label_noise": 0.1},
        {"location": 3},
    ]
    for number, options in enumerate(other_options):
        write_fake_run(tmp_path / f"b{number}", resolve_settings(seed=7, **options), 50)
    for number, options in enumerate(
        [{"digest": "e"}, {"frameworks": ["chainer"]}, {"frameworks": ["chainer", "torch"]}]
    ):
        write_fake_run(tmp_path / f"c{number}", resolve_settings(seed=7), 50, **options)
    rows, output = run_report(tmp_path)
    assert sorted((row["n"], row["test_error"]) for row in rows) == [("1", "50")] * 9 + [("5", "6.58")]
    assert [row["verdict"] for row in rows if row["n"] == "5"] == ["consistent"]
    assert [row["paper_error"] for row in rows if row["sigma"] == "0.3" or row["label_noise"] == "0.1"] == ["", ""]
    assert "a/copy repeats the seed and settings of a/0" in output
    labels = [
        line.partition("50.00")[0] for line in output.partition("Test error is")[0].splitlines() if "50.00" in line
    ]
    assert len(set(labels)) == 9


@pytest.mark.parametrize(
    ("file", "damage", "missing", "message"),
    [
        ("log.jsonl", lambda text: text[:-20], "1 unfinished", ""),
        ("log.jsonl", lambda text: text + "\n\n", "", ""),
        ("log.jsonl", lambda text: text.replace("\n", "\r\n"), "", ""),
        ("log.jsonl", lambda text: text + "{oops}\n", "1 unreadable", "Line 301 of runs/torch"),
        (
            "log.jsonl",
            lambda text: text.replace('"test_error": 6.4}', '"test_error": NaN}'),
            "1 unreadable",
            "does not end with",
        ),
        ("config.json", lambda text: text[:50], "1 unreadable", "not valid JSON"),
        (
            "config.json",
            lambda text: text.replace('"epochs": 300', '"epochs": "300"'),
            "1 unreadable",
            "its epochs is '300'",
        ),
        (
            "config.json",
            lambda text: text.replace('"lr": 0.05', '"lr": 0.5'),
            "1 unreadable",
            "do not match the directory's name",
        ),
    ],
)
def test_damaged_run_is_reported_as_missing(tmp_path, file, damage, missing, message):
    write_fake_sweep(tmp_path, "table2", get_default_error, Selection(METHOD_PAIR))
    [path] = tmp_path.glob(f"runs/torch/*mixfeat-seed0*/{file}")
    path.write_text(damage(path.read_text()))
    (_, row), output = run_report(tmp_path)
    assert row["missing"] == missing
    assert message in output


@pytest.mark.parametrize("edit", [{"format": 2}, {"cells": [{"settings": 3}]}, {"cells": [7]}, {"framework": "../x"}])
def test_runs_of_a_damaged_sweep_record_are_reported_as_standalone(tmp_path, edit):
    write_fake_sweep(tmp_path, "table2", get_default_error, Selection(METHOD_PAIR))
    [path] = tmp_path.glob("sweeps/*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    rows, output = run_report(tmp_path)
    assert [(row["experiment"], row["n"]) for row in rows] == [("runs", "5")] * 2
    assert path.name in output


def create_standalone_runs(
    directory, use_standard_names=False, seeds=range(5), method="mixfeat", frameworks=("torch",), **options
):
    runs = [resolve_settings(method=method, seed=seed, **options) for seed in seeds]
    return [
        write_fake_run(
            directory / (settings.name if use_standard_names else f"{method}{settings.seed}"),
            settings,
            get_default_error(settings),
            frameworks=frameworks,
        )
        for settings in runs
    ]


@pytest.mark.parametrize("use_standard_names", [True, False])
@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("config.json", lambda text: text[:50]),
        ("config.json", None),
        ("config.json", lambda text: text.replace('"sha256"', '"sha257"')),
        ("config.json", lambda text: text.replace('"seed"', '"sead"')),
        ("log.jsonl", lambda text: text + "{oops}\n"),
    ],
)
def test_damaged_standalone_run_prevents_a_verdict(tmp_path, use_standard_names, file, damage):
    create_standalone_runs(tmp_path, use_standard_names, method="vanilla")
    path = create_standalone_runs(tmp_path, use_standard_names)[2] / file
    path.write_text(damage(path.read_text())) if damage else path.unlink()
    (vanilla, row), output = run_report(tmp_path)
    assert (row["n"], row["verdict"]) == ("4", "none: runs are missing")
    is_assigned = use_standard_names or file == "log.jsonl"
    assert row["missing"] == ("1 unreadable" if is_assigned else "1 unreadable may belong here")
    assert vanilla["verdict"] == ("consistent" if is_assigned else "none: runs are missing")
    assert path.parent.name in output


def test_damaged_run_stays_in_its_mixed_framework_row(tmp_path):
    report_table2(tmp_path, lambda settings: {"error": get_default_error(settings), "frameworks": ("chainer", "torch")})
    next(tmp_path.glob("runs/torch/*mixfeat-seed0*/config.json")).write_text("")
    assert [row["verdict"] for row in run_report(tmp_path)[0]] == ["consistent", "none: runs are missing"]


def test_sweep_row_with_a_run_on_other_data_is_incomplete(tmp_path):
    rows, _ = report_table2(
        tmp_path, lambda settings: {"error": get_default_error(settings), "digest": "d" if settings.seed else "e"}
    )
    assert {row["verdict"] for row in rows} == {"none: runs are missing"}
    assert [row["missing"] for row in rows if row["n"] == "4"] == ["1 with other data"] * 2


@pytest.mark.parametrize("name", ["a", "z"])
@pytest.mark.parametrize("outcome", [{"error": 5.0}, {"error": 90, "epochs": 3, "diverged": True}])
def test_conflicting_runs_of_one_seed_are_excluded(tmp_path, name, outcome):
    create_standalone_runs(tmp_path)
    write_fake_run(tmp_path / name, resolve_settings(), **outcome)
    [row], output = run_report(tmp_path)
    assert (row["test_error"], row["missing"], row["verdict"]) == ("6.625", "1 conflicting", "none: runs are missing")
    assert "One seed has different results" in output and "mixfeat0 (6.4%)" in output


@pytest.mark.parametrize("options", [{"eval_every": 10}, {"train_size": 50_000}, {"test_size": 10_000}])
def test_settings_without_effect_do_not_split_rows(tmp_path, options):
    create_standalone_runs(tmp_path, method="vanilla")
    create_standalone_runs(tmp_path, seeds=[0, 1, 2], **options)
    create_standalone_runs(tmp_path, seeds=[3, 4])
    create_standalone_runs(tmp_path / "reference", frameworks=("chainer",))
    rows = {(row["method"], row["framework"]): row for row in run_report(tmp_path)[0]}
    row = rows["mixfeat", "torch"]
    assert (len(rows), row["n"], row["gain"], row["gain_interval"]) == (3, "5", "0.8", "paired")
    assert row["torch_minus_chainer"] == "0"


def test_other_augmentation_is_marked_and_not_compared(tmp_path):
    create_standalone_runs(tmp_path, method="vanilla")
    create_standalone_runs(tmp_path, augment="none")
    row = run_report(tmp_path)[0][1]
    assert (row["marks"], row["verdict"], row["gain"]) == ("own augment", "none: other settings", "")


@pytest.mark.parametrize(
    ("options", "data"),
    [
        ({"sigma": 0.2 + 1e-13}, {}),
        ({"label_noise": 0.1 + 1e-14}, {}),
        ({"lr": 0.05 + 1e-14}, {}),
        ({"augment": "crop"}, {}),
        ({"train_size": 2000}, {"train_size": 2000}),
        ({}, {"sha256": "d" * 63 + "e"}),
        ({}, {"test_subset": "random"}),
    ],
)
def test_rows_with_different_settings_have_different_labels(tmp_path, options, data):
    for name, changes, data_record in (("a", {}, {}), ("b", options, data)):
        settings = resolve_settings(**{"label_noise": 0.1, "test_size": 500} | changes)
        path = write_fake_run(tmp_path / name, settings, 7) / "config.json"
        config = json.loads(path.read_text())
        config["data"] |= {"train_size": 2000} | data_record
        path.write_text(json.dumps(config))
    table = build_results_table(collect_results(tmp_path).sections[0])
    labels = [column.heading for column in table.columns].index("Test error (%)")
    assert len({line[:labels] for line in table.lines}) == len(table.lines) == 2


def test_mixed_framework_runs_share_a_row_in_either_order(tmp_path):
    for seed, order in enumerate([("chainer", "torch"), ("torch", "chainer")]):
        outcome = {"error": 7, "frameworks": order}
        rows, _ = report_table2(tmp_path, lambda settings, outcome=outcome: outcome, [seed], order[0])
    assert [(row["framework"], row["n"]) for row in rows] == [("chainer+torch", "2")] * 2


def test_directory_without_runs_exits_with_status_2(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    for directory, message in ((tmp_path, "no runs to report"), (tmp_path / "absent", "is not a directory")):
        result = run_mixfeat("report", directory)
        assert (result.exit_code, message in result.output) == (2, True)
    assert not (tmp_path / "report").exists()
