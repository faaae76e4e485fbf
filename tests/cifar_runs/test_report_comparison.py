"""The comparison table, the baseline, and the pick over constructor options, on runs with prescribed results."""

import json
from pathlib import Path

import pytest
from scipy import stats
from sweep_helpers import read_report_csv, run_mixfeat, write_experiment_file, write_fake_run, write_fake_sweep

import cifar_runs
from cifar_runs.experiments.plan import Selection
from cifar_runs.report import figures
from cifar_runs.report.best import select_best_run
from cifar_runs.report.collect import collect_results
from cifar_runs.report.latex import split_into_floats
from cifar_runs.report.tables import build_comparison_table, build_results_table
from cifar_runs.training.options import resolve_settings

USER_SOURCE = """
import torch
class Cut(torch.nn.Module):
    def __init__(self, rate=0.5, mode="zero"):
        super().__init__()
        self.rate = rate
    def forward(self, x):
        return x * (1 + self.rate)
class Net(torch.nn.Sequential):
    def __init__(self, classes=10, width=4):
        pooling = torch.nn.AdaptiveAvgPool2d(1)
        super().__init__(torch.nn.Conv2d(3, width, 3), pooling, torch.nn.Flatten(), torch.nn.Linear(width, classes))
"""
EXPERIMENT = """
seeds = 3
baseline = "MixFeat"
[labels]
"cut.py:Cut" = "ChannelCut"
[settings]
model = "resnet8"
epochs = 2
validation_size = 100
[[grid]]
method = ["vanilla", "mixfeat"]
sigma = [0.1, 0.3]
[[grid]]
method = "cut.py:Cut"
method_options.rate = [0.05, 0.5]
"""
# By σ or rate: the validation error, and the test error of each seed. Each method's two orders are opposite.
RESULTS = {
    None: (30, [30.0, 31.0, 32.5]),
    0.1: (25, [11.0, 12.0, 13.0]),
    0.3: (20, [20.0, 21.5, 22.0]),
    0.05: (26, [5.0, 6.0, 7.0]),
    0.5: (24, [18.0, 19.0, 21.0]),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cifar_runs.report.writing.render_figures", lambda *_: [])
    Path("cut.py").write_text(USER_SOURCE)


def get_outcome(settings):
    validation_error, test_errors = RESULTS[settings.sigma or settings.get_arguments("method_options").get("rate")]
    return {"error": test_errors[settings.seed], "validation_error": validation_error - settings.seed / 10}


def write_sweep(text=EXPERIMENT, outcome=get_outcome, selection=None):
    write_fake_sweep(Path("out"), write_experiment_file(Path(), text), outcome, selection)
    return collect_results(Path("out")).sections[0]


def get_cells(table, heading):
    return next((column.cells for column in table.columns if column.heading == heading), None)


def get_bold_methods(table):
    return [get_cells(table, "Method")[index] for column in table.columns for index in sorted(column.bold_indices)]


def test_comparison_has_each_method_at_its_lowest_validation_error():
    section = write_sweep()
    table = build_comparison_table(section)
    assert [column.heading for column in table.columns] == ["Method", "Setting", "Test error (%)", "Gain over MixFeat"]
    assert [line[:3] for line in table.lines] == [
        ("Vanilla", "", "31.17 ± 0.73"),
        ("MixFeat", "σ = 0.3", "21.17 ± 0.60"),
        ("ChannelCut", "rate = 0.5", "19.33 ± 0.88"),  # the constructor's default, which the settings omit
    ]
    low, high = stats.ttest_rel(RESULTS[0.3][1], RESULTS[0.5][1]).confidence_interval()
    assert get_cells(table, "Gain over MixFeat")[1:] == ["", f"+1.83 [{low:+.2f}, {high:+.2f}]".replace("-", "−")]
    assert get_bold_methods(table) == ["ChannelCut"]
    assert get_cells(build_results_table(section), "Picked") == ["", "", "yes", "", "yes"]


def test_every_format_has_both_tables_and_the_bold_cell():
    write_sweep()
    output = run_mixfeat("report", "out").output
    html, markdown, latex = (Path(f"out/report/report.{suffix}").read_text("utf-8") for suffix in ("html", "md", "tex"))
    assert html.count("<strong>") == html.count("<strong>19.33 ± 0.88</strong>") == 1
    assert "| **19.33 ± 0.88** |" in markdown
    assert r"\mixfeatbest{19.33 $\pm$ 0.88}" in latex
    assert latex.index(r"\label{tab:tiny}") < latex.index(r"\label{tab:tiny:sweep}")
    for text in (output, html, markdown):
        assert (text.count("19.33 ± 0.88"), text.count("6.00 ± 0.58"), text.count("validation split")) == (2, 1, 1)
    comparison = Path("out/report/tiny.table.tex").read_text("utf-8")
    assert latex.startswith(comparison) and "19.33" in comparison and "6.00" not in comparison


def test_csv_keeps_stored_names_and_has_a_column_for_each_option():
    write_sweep()
    run_mixfeat("report", "out")
    row = read_report_csv(Path("out"))[-1]
    names = ("method", "model", "label", "baseline", "method_options.rate", "method_options.mode", "picked")
    assert [row[name] for name in names] == ["cut.py:Cut", "resnet8", "ChannelCut", "mixfeat", "0.5", "zero", "yes"]
    expected = stats.ttest_rel(RESULTS[0.3][1], RESULTS[0.5][1]).confidence_interval()
    assert (float(row["gain_low"]), float(row["gain_high"])) == pytest.approx(expected)


def test_without_validation_split_no_setting_is_picked_or_bold():
    section = write_sweep(EXPERIMENT.replace("validation_size = 100", ""))
    table = build_comparison_table(section)
    assert get_cells(table, "Setting") == ["", "σ = 0.1", "σ = 0.3", "rate = 0.05", "rate = 0.5"]
    assert (get_bold_methods(table), get_cells(table, "Gain over MixFeat")) == ([], None)
    assert all(row.gain is None for row in section.rows)
    footnotes = " ".join(table.footnotes)
    assert "MixFeat, ChannelCut are listed and none is picked, because there is no validation split" in footnotes
    assert "There is no gain over MixFeat" in footnotes


@pytest.mark.parametrize("state", [None, {"error": 50, "epochs": 1}])
def test_baseline_with_a_pending_setting_gives_no_pick_gain_or_bold(state):
    section = write_sweep(outcome=lambda settings: state if settings.sigma == 0.3 else get_outcome(settings))
    table = build_comparison_table(section)
    assert get_cells(table, "Setting") == ["", "σ = 0.1", "σ = 0.3", "rate = 0.5"]
    assert (get_bold_methods(table), get_cells(table, "Gain over MixFeat")) == ([], None)
    assert all(row.gain is None for row in section.rows)


def test_row_with_a_diverged_run_is_not_bold():
    def get_diverged_outcome(settings):
        has_diverged = settings.method == "cut.py:Cut" and settings.seed == 2
        return {"error": 90, "epochs": 1, "diverged": True} if has_diverged else get_outcome(settings)

    table = build_comparison_table(write_sweep(EXPERIMENT.replace("[0.05, 0.5]", "0.05"), get_diverged_outcome))
    assert (get_bold_methods(table), get_cells(table, "n")) == (["MixFeat"], ["3", "3", "2 of 3"])
    assert get_cells(table, "Notes") == ["", "", "1 diverged"]


def test_pick_covers_model_options_and_learning_rate():
    text = EXPERIMENT.partition("[[grid]]")[0].replace('"resnet8"', '"cut.py:Net"').replace("py:Cut", "py:Net")
    text += '[[grid]]\nmethod = ["vanilla", "mixfeat"]\nmodel_options.width = [4, 8]\nlr = [0.05, 0.1]'
    best_values = {"vanilla": (4, 0.1), "mixfeat": (8, 0.05)}

    def get_width_outcome(settings):
        width = settings.get_arguments("model_options")["width"]
        is_best = (width, settings.lr) == best_values[settings.method]
        return {"error": width + 100 * settings.lr, "validation_error": 10 if is_best else 20}

    section = write_sweep(text, get_width_outcome)
    table = build_comparison_table(section)
    assert get_cells(table, "Setting") == ["model width = 4, learning rate 0.1", "model width = 8, learning rate 0.05"]
    assert get_cells(table, "Gain over MixFeat") == ["−1.00 [−1.00, −1.00]", ""]
    assert {row.gain.value for row in section.rows if row.gain} == {0}  # the second table pairs equal settings


def test_each_condition_has_its_own_bold_row():
    def get_error(settings):
        return 10 - (settings.method == {"cifar10": "mixup", "cifar100": "swapout"}[settings.dataset])

    write_fake_sweep(Path("out"), "table2", get_error, Selection(seeds=[0]))
    table = build_comparison_table(collect_results(Path("out")).sections[0])
    assert (get_bold_methods(table), table.breaks) == (["Mixup", "Swapout"], {8})


def test_latex_floats_keep_groups_whole_and_name_each_condition_once():
    write_fake_sweep(Path("out"), "table1", lambda settings: 10, Selection(seeds=[0]))
    floats = list(split_into_floats(build_comparison_table(collect_results(Path("out")).sections[0])))
    assert [len(part.rows) for part in floats] == [34, 10]
    assert [cells[1].lines for _, cells in floats[1].rows[:5]] == [["DenseNet-40"], [], [], [], ["DenseNet-BC-100"]]


@pytest.mark.parametrize("name", ["cut.py:Cut", "./cut.py:Cut", "Cut", "ChannelCut"])
def test_baseline_option_and_best_run_accept_name_class_or_label(name):
    write_sweep()
    assert "Gain over ChannelCut" in run_mixfeat("report", "out", "--baseline", name).output
    assert [row["gain"][:5] for row in read_report_csv(Path("out"))] == ["-11.8", "7.333", "-1.83", "", ""]
    settings = json.loads((cifar_runs.best_run("out", method=name) / "config.json").read_text())["settings"]
    assert (settings["method"], settings["method_options"], settings["seed"]) == ("cut.py:Cut", {}, 2)
    assert "-mixfeat-" in cifar_runs.best_run("out").name


def test_combined_method_has_its_own_row_label_and_best_run():
    section = write_sweep(EXPERIMENT.replace('method = "cut.py:Cut"', 'method = ["cut.py:Cut", "cut.py:Cut+mixup"]'))
    table = build_comparison_table(section)
    assert [line[:2] for line in table.lines[2:]] == [
        ("ChannelCut", "rate = 0.5"),
        ("ChannelCut + Mixup", "rate = 0.5"),
    ]
    expected = cifar_runs.best_run("out", "Cut+mixup")
    assert "-Cut+mixup-" in expected.name
    assert select_best_run(Path("out"), "cut.py:Cut+mixup") == (expected, "cut.py:Cut+mixup")


def test_best_method_is_a_code_location_only_if_its_file_exists():
    write_sweep()
    expected = cifar_runs.best_run("out", "Cut")
    Path("cut.py").rename("renamed.py")
    assert select_best_run(Path("out"), "cut.py:Cut") == (expected, None)
    assert select_best_run(Path("out"), "renamed.py:Cut") == (expected, "renamed.py:Cut")
    assert select_best_run(Path("out"), "mixfeat") == (cifar_runs.best_run("out"), None)


@pytest.mark.parametrize("arguments", ["report out --baseline mixup", "evaluate out --best --method mixup"])
def test_unknown_method_is_refused_with_the_choices(arguments):
    write_sweep()
    result = run_mixfeat(*arguments.split())
    assert result.exit_code == 2 and "Choose from: vanilla, mixfeat, cut.py:Cut" in result.output
    assert not Path("out/report").exists()


def test_baseline_option_applies_to_standalone_runs():
    for method, error in (("mixup", 9), ("mixfeat", 7)):
        write_fake_run(Path("out", method), resolve_settings(method=method), error)
    run_mixfeat("report", "out", "--baseline", "mixup")
    assert [(row["method"], row["gain"]) for row in read_report_csv(Path("out"))] == [("mixfeat", "2"), ("mixup", "")]


def test_baseline_that_no_command_selected_is_reported():
    write_sweep(selection=Selection({"method": ["vanilla", "cut.py:Cut"]}))
    output = run_mixfeat("report", "out").output
    assert "no command selected its baseline" in output and "Gain over" not in output


def draw_figure(section, monkeypatch):
    monkeypatch.setattr(figures, "_encode_figure", lambda description, caption, figure: (figure, caption))
    return figures.render_figures(section, pytest.fail)[0]


def test_default_figure_shows_the_picked_settings(monkeypatch):
    figure, caption = draw_figure(write_sweep(), monkeypatch)
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["Vanilla", "MixFeat", "ChannelCut"]
    assert [bar.lines[0].get_xdata()[0] for bar in figure.axes[0].containers] == pytest.approx(
        [31.17, 21.17, 19.33], 1e-3
    )
    assert "picked by validation error" in caption


def test_panel_draws_error_against_a_method_option(monkeypatch):
    panels = '[[panel]]\nx = "method_options.rate"\n[[panel]]\nx = "method_options.mode"'
    section = write_sweep(f'{EXPERIMENT}method_options.mode = ["zero", "mean"]\n{panels}')
    by_rate, by_mode = draw_figure(section, monkeypatch)[0].axes
    assert by_rate.get_xlabel() == "rate"
    assert [list(series.lines[0].get_xdata()) for series in by_rate.containers] == [[0.05, 0.5]] * 2
    assert [text.get_text() for text in by_rate.get_legend().get_texts()] == [
        *("Vanilla", "MixFeat, σ = 0.1", "MixFeat, σ = 0.3", "ChannelCut, mode = zero", "ChannelCut, mode = mean")
    ]
    assert len(by_mode.get_yticklabels()) == 7  # text values have no axis
