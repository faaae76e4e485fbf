"""Reading experiment files, and turning them and the command's options into runs."""

import tomllib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sweep_helpers import TINY_EXPERIMENT, write_experiment_file

from cifar_runs.common.errors import InputError
from cifar_runs.experiments import load_experiment
from cifar_runs.experiments.definition import SETTING_TYPES, parse_experiment, parse_seeds
from cifar_runs.experiments.plan import Selection, plan_cells
from cifar_runs.training.options import resolve_settings

EXAMPLE = Path(__file__).parents[2] / "examples" / "experiment.toml"


def load_cells(name, seeds=None, filters=None, **overrides):
    return plan_cells(load_experiment(str(name)), Selection(filters or {}, overrides, seeds))


def load_runs(*arguments, **options):
    return {run for cell in load_cells(*arguments, **options) for run in cell.runs}


def test_built_in_grids_have_expected_sizes_and_share_runs():
    sizes = {"table1": 220, "table2": 80, "table3": 25, "figure3": 20, "figure4": 120, "ncmn-table3": 140}
    assert {name: len(load_runs(name)) for name in sizes} == sizes
    assert load_runs("figure3") < load_runs("table1")
    assert len(load_runs("table1") & load_runs("table2")) == 40
    assert len(load_runs("table1") & load_runs("figure5")) == 45
    assert load_runs("ncmn-figure2") == load_runs("ncmn-table2")


def test_figure5_keeps_updates_and_evaluations_equal_as_the_set_shrinks():
    for epochs, overrides in ((300, {}), (6, {"epochs": 6})):
        size_grid_runs = [cell.settings for cell in load_cells("figure5", **overrides) if "sizes" in cell.grids]
        assert len(size_grid_runs) == 24
        assert {run.epochs * (run.train_size or 50_000) for run in size_grid_runs} == {epochs * 50_000}
        assert {run.epochs / run.eval_every for run in size_grid_runs} == {epochs}


def test_train_size_never_changes_the_epochs_and_filters_a_grid_that_lists_it():
    assert {(run.train_size, run.epochs) for run in load_runs("figure5", train_size=512)} == {(512, 300)}
    size_grid_runs = [cell.settings for cell in load_cells("figure5", train_size=2000) if "sizes" in cell.grids]
    assert [(run.train_size, run.epochs) for run in size_grid_runs] == [(2000, 7500)] * 4


def test_sweep_settings_match_train_settings():
    options = {
        "label_noise": 0.5,
        "train_size": 1024,
        "test_size": 2000,
        "batch_size": 64,
        "epochs": 80,
        "eval_every": 4,
    }
    methods = ("vanilla", "mixfeat", "mixup", "mixfeat+mixup")
    expected = {resolve_settings(method=method, seed=seed, **options).name for method in methods for seed in range(3)}
    assert {run.name for run in load_runs("figure4", [0, 1, 2], **options)} == expected


def test_grid_expands_in_key_order(tmp_path):
    cells = load_cells(
        write_experiment_file(tmp_path, "[[grid]]\naugment = ['None', 'crop']\nmethod = ['mixup', 'vanilla']")
    )
    assert [(cell.settings.augment, cell.settings.method) for cell in cells] == [
        (augment, method) for augment in ("none", "crop") for method in ("mixup", "vanilla")
    ]


def test_filters_accept_paper_names():
    [cell] = load_cells("Table 1", filters={"model": ["ResNet-110"], "dataset": ["CIFAR-100"], "method": ["MixFeat"]})
    assert cell.settings == resolve_settings(model="resnet110", dataset="cifar100")
    assert load_experiment("table1").published[cell.published].error == 23.58


def test_published_value_requires_matching_settings():
    def get_published_flags(**options):
        return {(cell.published is not None, cell.as_published) for cell in load_cells("table2", **options)}

    assert (
        get_published_flags(precision="bf16", eval_every=10) == get_published_flags(train_size=50_000) == {(True, True)}
    )
    assert get_published_flags(epochs=600, train_size=25_000) == get_published_flags(batch_size=64) == {(True, False)}
    assert (
        get_published_flags(label_noise=0.1)
        == get_published_flags(filters={"dataset": ["synthetic"]})
        == {(False, False)}
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filters": {"model": ["resnet56"]}}, "no such run with model resnet56. It has: resnet20"),
        ({"filters": {"method": ["mixfet"]}}, "Did you mean 'mixfeat'"),
        ({"filters": {"dataset": ["cifar100"]}}, "no such run with dataset cifar100"),
        ({"filters": {"dataset": ["cifar10", "synthetic"]}}, "must be the only --dataset"),
        ({"train_size": 64}, "smaller than a batch of 128"),
        ({"epochs": 0}, "epochs must be from 1"),
        ({"label_noise": 50.0}, "label-noise must be from 0 to 1"),
    ],
)
def test_invalid_selection_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        load_cells("table3", **options)


def test_parse_seeds_accepts_count_list_and_range():
    assert [parse_seeds(text) for text in ("3", "3,", "0, 2,7,2", "5-7,0")] == [[0, 1, 2], [3], [0, 2, 7], [5, 6, 7, 0]]
    for text in ("0", "", "-1", "1.5", "7-5", "0-99999999999", "99999999999,", "a"):
        with pytest.raises(InputError, match="--seeds"):
            parse_seeds(text)


def test_file_with_bom_and_crlf_loads_identically(tmp_path):
    text, path = EXAMPLE.read_text(encoding="utf-8"), tmp_path / "Experiment.TOML"
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_experiment(str(path)) == load_experiment(str(EXAMPLE))
    assert [cell.settings.sigma for cell in load_cells(path)] == [None, 0.1, 0.3]
    path.write_bytes(text.encode("utf-16"))
    with pytest.raises(InputError, match="Save it as UTF-8"):
        load_experiment(str(path))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"at least one \[\[grid\]\]"),
        ("title = ", "not valid TOML.*(line 1|end of document)"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * 2**20 + "\n", "limit of 1 MiB"),
        ("seeds = 2\ntitle =\xa0'a'", r"line 2.*title =\\xa0"),
        ("format = 2", "newer mixfeat"),
        ("epochs = 3\n[[grid]]", r"epochs belongs under \[settings\]"),
        ("[[grid]]\nsigmas = 0.1", "In grid 1: Unknown key 'sigmas'. Did you mean 'sigma'"),
        ("[[grid]]\nlabel-noise = 0.1\nlabel_noise = 0.2", "label_noise is given twice"),
        ("[[grid]]\nsigma = '0,2'", "sigma must be a number"),
        ("[[grid]]\nsigma = nan", "sigma must be a number"),
        ("[[grid]]\nsigma = -0.1", "In grid 1 of tiny: .*sigma"),
        ("notes = [{}]\n[[grid]]", "toml: notes must be text in quotes"),
        ("[[grid]]\n[[grid]]\nepochs = [1, 2.5]", "In grid 2: epochs must be a whole number; got 2.5"),
        (TINY_EXPERIMENT + "[[panel]]\nwhere = 3", "In panel 1: where must be a table"),
        (TINY_EXPERIMENT + "[[published]]\nmethod = 'vanilla'", "In published 1: error is missing"),
        ("[[grid]]\nepochs = true", "epochs must be a whole number"),
        ("[[grid]]\nmethod = []", "method is an empty list"),
        ("[[grid]]\nmethod = 'mixup'\nsigma = 0.1", "None of its methods has a sigma"),
        ("[[grid]]\nmodel = 'densenet40'\nmethod = 'swapout'", "cannot be used on densenet40"),
        (f"[[grid]]\nepochs = {list(range(1, 999))}\nlr = {list(range(999))}", "4,985,010 runs; the limit is 20,000"),
        (TINY_EXPERIMENT + "[[published]]\nmethod = 'mixup'\nerror = 1", "published 1 .* matches 0"),
        (TINY_EXPERIMENT + "[[published]]\nmethod = 'vanilla'\nerror = 1\n" * 2, "published 2 .* same cell"),
        ("[[grid]]\nsigma = [0.1, 0.3]\n[[published]]\nerror = 1", "matches 2"),
        (TINY_EXPERIMENT + "[[published]]\nerror = 1\nstandard_error = 0.1", "needs the number of runs"),
        (TINY_EXPERIMENT + "[[panel]]\ngrid = 'sizes'", "no .* has that name"),
        (TINY_EXPERIMENT + "[[panel]]\nwhere = { epochs = 7 }", "no run of the grids matches"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_file_error_names_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_cells(write_experiment_file(tmp_path, text))


def test_unknown_experiment_is_rejected():
    with pytest.raises(InputError, match="Did you mean 'table1'"):
        load_experiment("tabel1")
    with pytest.raises(InputError, match="no experiment file"):
        load_experiment("absent.toml")


SCALARS = st.integers() | st.floats() | st.booleans() | st.sampled_from(["", "mixfeat", "resnet8", "cifar10", "sigma"])
KEYS = st.sampled_from(
    [*SETTING_TYPES, "name", "equal_updates", "error", "runs", "x", "per", "where", "seeds", "notes"]
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2), max_leaves=3
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([None, "settings", "grid", "panel", "published"]), KEYS, VALUES)
def test_arbitrary_edit_plans_runs_or_raises_input_error(section, key, value):
    document = tomllib.loads(TINY_EXPERIMENT + "[[panel]]\n[[published]]\nmethod = 'vanilla'\nerror = 7")
    table = document.get(section, document)
    (table[0] if isinstance(table, list) else table)[key] = value
    try:
        cells = plan_cells(parse_experiment("edited", document), Selection())
    except InputError:
        return
    assert cells
    if section == "grid" and key in SETTING_TYPES and not isinstance(value, list):
        assert value in {getattr(cell.settings, key) for cell in cells}
