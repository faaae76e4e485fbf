"""The built-in published values against the papers' text, in the directory that MIXFEAT_PAPERS names."""

import os
import re
from pathlib import Path

import pytest

from cifar_runs.experiments import BUILT_IN_NAMES, load_experiment
from cifar_runs.experiments.papers import find_published_result
from cifar_runs.experiments.plan import Selection, plan_cells
from torch_port import parse_model, resolve_method

DATASETS = ("cifar10", "cifar100")
needs_papers = pytest.mark.skipif(
    not os.environ.get("MIXFEAT_PAPERS"),
    reason="MIXFEAT_PAPERS names no directory with mixfeat.txt and ncmn-poster.txt",
)


def read_table_rows(filename, start, end):
    """Return the cells of each table row between the phrases `start` and `end`, without TeX markup."""
    text = (
        Path(os.environ["MIXFEAT_PAPERS"], filename).read_text(encoding="utf-8").partition(start)[2].partition(end)[0]
    )
    text = re.sub(r"\\boldsymbol|[${}*]", "", text).replace("\\pm", "±")
    return [line.split("\t") for line in text.splitlines() if "\t" in line and re.search(r"\d\.\d\d", line)]


def parse_error_cell(cell):
    error, _, spread = cell.partition("±")
    return float(error), float(spread) if spread else None


def parse_method_name(name):
    return "vanilla" if name == "None" else resolve_method(name.removesuffix(" (ours)")).name


def load_published_values(name, *keys, spread="standard_error"):
    experiment = load_experiment(name)
    cells = [cell for cell in plan_cells(experiment, Selection()) if cell.published is not None]
    assert len(cells) == len(experiment.published)
    entries = {
        tuple(getattr(cell.settings, key) for key in keys): experiment.published[cell.published] for cell in cells
    }
    unused_spread = "plus_minus" if spread == "standard_error" else "standard_error"
    assert all(getattr(entry, unused_spread) is None for entry in entries.values())
    assert all(entry.runs == (None if entry.standard_error is None else 5) for entry in entries.values())
    return {key: (entry.error, getattr(entry, spread)) for key, entry in entries.items()}


@needs_papers
def test_table1_and_figure3_match_paper():
    paper, dataset = {}, None
    for data, family, depth, _, *cells in read_table_rows("mixfeat.txt", "Table 1: Benchmark", "Figure 3: Training"):
        dataset = data.replace("C", "cifar") if data else dataset
        for name, cell in zip(("vanilla", "mixup", "manifold-mixup", "mixfeat"), cells, strict=True):
            if cell != "-":
                paper[dataset, parse_model(f"{family}-{depth}").name, name] = parse_error_cell(cell)
    assert len(paper) == 44
    assert load_published_values("table1", "dataset", "model", "method") == paper
    assert load_published_values("figure3", "dataset", "model", "method") == {
        key: paper[key] for key in paper if "pyramid" in key[1]
    }


@needs_papers
def test_table2_matches_paper():
    lines = read_table_rows("mixfeat.txt", "Table 2: Comparison", "3.3.1")
    paper = {
        (data, parse_method_name(line[0])): parse_error_cell(cell)
        for line in lines
        for data, cell in zip(DATASETS, line[1:], strict=True)
    }
    assert load_published_values("table2", "dataset", "method") == paper


@needs_papers
def test_table3_matches_paper():
    lines = read_table_rows("mixfeat.txt", "Table 3: Comparison", "5 VISUALIZATION")
    paper = {(int(location[1]) if location[1].isdigit() else None,): parse_error_cell(cell) for location, cell in lines}
    assert load_published_values("table3", "location") == paper


@needs_papers
def test_figure5_matches_paper():
    text = Path(os.environ["MIXFEAT_PAPERS"], "mixfeat.txt").read_text(encoding="utf-8")
    matches = re.findall(r"([\d.]+)% \(\$\\(\w+) = ([\d.]+)\$\) for (?:the )?(?:original )?([\w.-]*(?:Feat|ian))", text)
    paper = {
        (
            parse_method_name(name),
            *(float(value) if symbol == option else None for option in ("sigma", "alpha")),
        ): parse_error_cell(error)
        for error, symbol, value, name in matches
    }
    assert load_published_values("figure5", "method", "sigma", "alpha") == paper


@needs_papers
@pytest.mark.parametrize(
    ("name", "model", "first_column"), [("ncmn-table1", "cnn-16-10", 0), ("ncmn-table2", "wrn-22-7.5", 3)]
)
def test_ncmn_tables_1_and_2_match_poster(name, model, first_column):
    lines = [
        line[first_column : first_column + 3]
        for line in read_table_rows("ncmn-poster.txt", "Table 2: CIFAR", "Table 3: More")
    ]
    paper = {
        (data, model, parse_method_name(line[0])): parse_error_cell(cell)
        for line in lines
        for data, cell in zip(DATASETS, line[1:], strict=True)
    }
    assert load_published_values(name, "dataset", "model", "method", spread="plus_minus") == paper


@needs_papers
def test_ncmn_table3_matches_poster_except_quoted_rows():
    paper = {}
    for model, _, epochs, kinds, *cells in read_table_rows("ncmn-poster.txt", "Table 3: More", "We identified"):
        for data, cell in zip(DATASETS, cells, strict=True) if "[" not in model else ():
            for kind, error in zip(kinds.replace("Shake", "shake-shake").split("/"), cell.split("/"), strict=True):
                paper[data, parse_model(model).name, parse_method_name(kind), int(epochs)] = parse_error_cell(error)
    assert load_published_values("ncmn-table3", "dataset", "model", "method", "epochs") == paper


@pytest.mark.parametrize("name", BUILT_IN_NAMES)
def test_lookup_by_settings_matches_experiment_value(name):
    experiment = load_experiment(name)
    cells = plan_cells(experiment, Selection())
    assert cells
    for cell in cells:
        if cell.published is not None:
            assert cell.as_published
            assert find_published_result(cell.settings).error == experiment.published[cell.published].error
