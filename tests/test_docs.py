"""Every example in the manual runs, and every link in it resolves.

A page's `python` blocks run as one script, and so do its `sh` blocks. Each command of a `console` block runs as it is
written, or with options that shorten it, and must print what the page shows.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
from inline_worker import open_inline_pool
from manual import (
    CLUSTER_COMMAND_PATTERN,
    INSTALL_COMMAND_PATTERN,
    PAGES,
    ROOT,
    SINGLE_RUN_DRY_RUN_OPTIONS,
    TINY_RUN_OPTIONS,
    extract_code_blocks,
    extract_console_commands,
    get_expected_exit_code,
    get_shortening_options,
    is_documented_output,
)

from mixfeat_cli import app

# The contents of old.py and new.py, which the pages use as the reader's files.
CHAINER_MODEL_SOURCE = """
import chainer
class Net(chainer.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.conv = chainer.links.Convolution2D(3, 2, 3)
    def __call__(self, x):
        return self.conv(x)
class Loss(Net):
    def __call__(self, x):
        return chainer.functions.mean(self.conv(x) ** 2)
def setup():
    model = Loss()
    return model, chainer.optimizers.SGD(0.1).setup(model)
"""
TORCH_MODEL_SOURCE = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 2, 3)
    def forward(self, x):
        return self.conv(x)
class Loss(Net):
    def forward(self, x):
        return self.conv(x).square().mean()
def setup():
    model = Loss()
    return model, torch.optim.SGD(model.parameters(), 0.1)
"""


def list_page_parameters(*languages):
    pairs = [(page, language) for page in PAGES for language in languages if extract_code_blocks(page, language)]
    return [pytest.param(page, language, id=f"{page.name}-{language}") for page, language in pairs]


COMMANDS = {
    command: outputs
    for command, outputs in extract_console_commands().items()
    if not re.match(f"{INSTALL_COMMAND_PATTERN}|{CLUSTER_COMMAND_PATTERN}", command)
}


def list_command_parameters(shortened):
    """Select the shortened commands or the others. Benchmarks are marked `full`, since they are slow even so."""
    return [
        pytest.param(command, id=command, marks=[pytest.mark.full] if command.startswith("mixfeat bench") else [])
        for command in COMMANDS
        if bool(get_shortening_options(command)) == shortened
    ]


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """A temporary working directory with a copy of examples/."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("CIFAR10", str(tmp_path / "cifar.npz"))
    return tmp_path


def create_input_files(command, working_directory, mixfeat_command):
    import chainer
    import numpy as np

    import chainer_ref

    (working_directory / "old.py").write_text(CHAINER_MODEL_SOURCE)
    (working_directory / "new.py").write_text(TORCH_MODEL_SOURCE)
    np.savez("batch.npz", np.random.default_rng(0).standard_normal((4, 3, 8, 8), "float32"))
    np.savez("theirs.npz", **{"conv/W": np.ones((2, 3, 3, 3), "float32"), "conv/b": np.ones(2, "float32")})
    if command.startswith("mixfeat report"):
        shutil.copytree(ROOT / "docs/results/figure4", "results", ignore=shutil.ignore_patterns("report"))
    if " model.npz " in command or "snapshot" in command:
        model = chainer_ref.build_model("resnet8")
        chainer.serializers.save_npz("model.npz", model)
        batches = chainer.iterators.SerialIterator([0], 1)
        updater = chainer.training.StandardUpdater(batches, chainer_ref.NesterovAG().setup(model))
        trainer = chainer.training.Trainer(updater, stop_trigger=lambda trainer: True)
        trainer.run()
        chainer.serializers.save_npz("result/snapshot_iter_1000", trainer)
    if " RUN " in command:
        shutil.copytree(next(ROOT.glob("docs/results/full-run/runs/torch/*-mixfeat-*")), "RUN")
        images, labels = np.random.default_rng(0).integers(256, size=(10, 32, 32, 3), dtype="u1"), np.arange(10)
        np.savez("cifar.npz", x_train=images, y_train=labels, x_test=images[:3], y_test=labels[:3])
    if "runs/resnet20" in command:
        mixfeat_command("train", "--framework", "chainer", *TINY_RUN_OPTIONS.split(), "--out", "runs/resnet20")


@pytest.mark.parametrize(("page", "language"), list_page_parameters("python", "sh"))
def test_documented_scripts_run(page, language, working_directory):
    interpreter = [sys.executable, "-c"] if language == "python" else ["bash", "-euc"]
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = "\n".join(extract_code_blocks(page, language))
    process = subprocess.run([*interpreter, script], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.parametrize("command", list_command_parameters(shortened=False))
@pytest.mark.usefixtures("short_parity_suite")
def test_command_prints_documented_output(command, working_directory, mixfeat_command):
    program, *arguments = shlex.split(command)
    assert program == "mixfeat"
    create_input_files(command, working_directory, mixfeat_command)
    assert_documented_result(command, mixfeat_command(*arguments))


@pytest.mark.parametrize("command", list_command_parameters(shortened=True))
def test_long_command_runs_with_shortening_options(command, working_directory, mixfeat_command, monkeypatch):
    monkeypatch.setattr("cifar_runs.sweep.estimate.open_local_pool", open_inline_pool)  # for the dry runs
    documented_arguments = shlex.split(command)[1:]
    parse_arguments(typer.main.get_command(app), documented_arguments)
    without_data = shlex.split(re.sub(r" --data \S+", "", command))[1:]
    result = mixfeat_command(*without_data, *get_shortening_options(command).split())
    assert_documented_result(command, result)


def assert_documented_result(command, result):
    assert result.exit_code == get_expected_exit_code(COMMANDS[command]), result.output
    for documented_output in COMMANDS[command]:
        assert is_documented_output(documented_output, result.output), result.output


def parse_arguments(command, arguments):
    """Raise if the real command line would reject these arguments. Nothing is run."""
    while arguments and arguments[0] in getattr(command, "commands", {}):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    command.make_context(command.name, list(arguments))


@pytest.mark.parametrize(("page", "language"), list_page_parameters("toml"))
def test_experiment_files_pass_a_dry_run(page, language, working_directory, mixfeat_command):
    for block in extract_code_blocks(page, language):
        (working_directory / "experiment.toml").write_text(block, encoding="utf-8")
        result = mixfeat_command("reproduce", "experiment.toml", *SINGLE_RUN_DRY_RUN_OPTIONS.split())
        assert result.exit_code == 0, result.output


def test_documented_case_list_matches_export(working_directory, mixfeat_command):
    (documented_output,) = (json.loads(block) for page in PAGES for block in extract_code_blocks(page, "json"))
    assert mixfeat_command("cases", "export", "cases").exit_code == 0
    exported = json.loads((working_directory / "cases" / "cases.json").read_text("utf-8"))
    assert documented_output == exported | {"cases": exported["cases"][:1]}


@pytest.mark.parametrize(("page", "language"), list_page_parameters("text"))
def test_quoted_code_matches_source(page, language):
    sources = [path.read_text("utf-8") for name in ("parity_tests", "examples") for path in (ROOT / name).rglob("*.py")]
    for block in extract_code_blocks(page, language):
        assert "def " not in block or any(block in source for source in sources), block


ACTUAL_OUTPUT = "A heading\n\n  error  12.50 of 22,284 at eps 2e-5: agrees\ndifference 7.1e-15: differs\n"
DOCUMENTED_OUTPUT = "...\nerror 12.50 of 22,284 at eps 2e-5: agrees\n...\ndifference ...: differs"


def test_output_matcher_accepts_ellipses_and_other_white_space():
    assert is_documented_output(DOCUMENTED_OUTPUT, ACTUAL_OUTPUT)


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        ("12.50", "12.51"),
        ("12.50", "12.5"),
        ("12.50", "12x50"),
        ("error 12.50", "... 2.50"),
        ("22,284", "22,285"),
        ("2e-5", "1e-5"),
        ("agrees", "differs"),
        ("...\nerror", "error"),
        ("\n...\ndifference ...: differs", ""),
        ("2e-5: agrees\n...\ndifference ", ""),  # an ellipsis within a line must not reach the next line's verdict
    ],
)
def test_output_matcher_rejects_wrong_output(original, replacement):
    assert not is_documented_output(DOCUMENTED_OUTPUT.replace(original, replacement), ACTUAL_OUTPUT)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", page.read_text("utf-8"))):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_readme_lists_every_page():
    table = (ROOT / "README.md").read_text("utf-8").partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in table] == []
