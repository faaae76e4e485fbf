import dataclasses
import subprocess
import sys

import pytest
import typer

import mixfeat_cli
from cifar_runs.common.errors import InputError
from cifar_runs.experiments.definition import KEYS
from cifar_runs.protocol.settings import OPTIONS, Settings
from cifar_runs.training.options import resolve_settings


def get_recipe_values(settings):
    return settings.protocol, settings.epochs, settings.batch_size, settings.lr, settings.weight_decay, settings.sigma


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("mixfeat", 300, 128, 0.05, 5e-4, 0.2)),
        ({"model": "PyramidNet-272", "method": "Vanilla"}, ("mixfeat", 300, 32, 0.01, 5e-4, None)),
        ({"model": "wrn-22-7.5", "method": "NCMN-0"}, ("ncmn", 200, 128, 0.04, 5e-6, 0.35)),
        ({"model": "wrn-22-7.5", "method": "ncmn1", "dataset": "CIFAR-100"}, ("ncmn", 200, 128, 0.04, 2e-4, 0.25)),
        ({"model": "wrn-22-7.5", "method": "ncmn2"}, ("ncmn", 200, 128, 0.03, 2e-5, 0.40)),
        ({"model": "wrn-28-10", "method": "ncmn2", "dataset": "cifar100"}, ("ncmn", 200, 128, 0.04, 2e-4, 0.35)),
        ({"model": "densenet-bc40-48", "method": "vanilla"}, ("ncmn", 300, 128, 0.04, 5e-6, None)),
        ({"model": "wrn-22-2", "method": "ncmn2", "protocol": "mixfeat"}, ("mixfeat", 300, 128, 0.05, 5e-4, 0.40)),
        ({"protocol": "NCMN", "sigma": 0, "weight_decay": 0}, ("ncmn", 200, 128, 0.04, 0, 0)),
    ],
)
def test_default_settings_match_papers(options, expected):
    assert get_recipe_values(resolve_settings("chainer", **options)) == expected


def test_learning_rate_follows_protocol_schedule():
    def get_learning_rates(epochs, at_epochs, **options):
        return [resolve_settings("chainer", epochs=epochs, **options).recipe.get_lr(epoch) for epoch in at_epochs]

    assert get_learning_rates(300, (1, 150, 151, 225, 226, 300)) == pytest.approx(
        [0.05, 0.05, 0.005, 0.005, 0.0005, 0.0005]
    )
    assert get_learning_rates(7, (3, 4, 5, 6)) == pytest.approx([0.05, 0.005, 0.005, 0.0005])
    assert get_learning_rates(1, (1,)) == [0.05]
    assert get_learning_rates(6, (1, 3, 4), protocol="ncmn") == pytest.approx([0.04, 0.03, 0.02])


def test_run_name_is_independent_of_option_spelling():
    name = resolve_settings("chainer").name
    assert name == resolve_settings("chainer", model="ResNet-20", dataset="CIFAR-10", sigma=0.2, label_noise=0).name
    assert name != resolve_settings("chainer", sigma=0.25).name


def test_new_setting_at_its_stored_default_keeps_run_name():
    extended_settings = dataclasses.make_dataclass(
        "ExtendedSettings", [("warm_up", int | None, None)], bases=(Settings,), frozen=True
    )
    options = resolve_settings("chainer").stored
    assert extended_settings(**options).name == "cifar10-resnet20-mixfeat-seed0-41207c4999"  # as release 0.1.0 named it
    assert extended_settings(**options, warm_up=5).name != extended_settings(**options).name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sigma -0.1", "not negative"),
        ("--augment flip", "Choose from: flip-crop, crop, none"),
        ("--sigma nan", "finite"),
        ("--method mixfaet", "Did you mean 'mixfeat'"),
        ("--dataset cifer10", "Did you mean 'cifar10'"),
        ("--framework chianer", "Did you mean 'chainer'"),
        ("--model densenet40 --method swapout", "has none"),
        ("--train-size 100", "smaller than a batch of 128"),
        ("--label-noise 50", "from 0 to 1"),
        ("--epochs 0", "epochs must be from 1"),
        ("--lr inf", "finite"),
        ("--seed -1", "seed must be"),
        ("--device cuda:99", "GPU"),
        ("--precision bf16", "needs --framework torch"),
        ("--data nowhere", "nowhere"),
    ],
)
def test_invalid_option_is_refused_before_any_output(mixfeat_command, tmp_path, arguments, message):
    # A missing file replaces the data, so that a missed refusal cannot start a download.
    common_arguments = "train", "--framework", "chainer", "--data", tmp_path / "absent", "--out", tmp_path / "run"
    result = mixfeat_command(*common_arguments, *arguments.split())
    assert result.exit_code == 2 and message in result.stderr
    assert not list(tmp_path.iterdir())


def test_each_declared_option_reaches_command_line_and_experiment_files():
    parameters = {
        parameter.name: parameter for parameter in typer.main.get_command(mixfeat_cli.app).commands["train"].params
    }
    assert {name: parameters[name].default for name in OPTIONS} == {name: OPTIONS[name].default for name in OPTIONS}
    assert set(KEYS) == OPTIONS.keys() - {"seed"}


@pytest.mark.parametrize("name", ["epoch", "Epochs"])
def test_unknown_option_raises_input_error_with_suggestion(name):
    with pytest.raises(InputError, match="Did you mean 'epochs'"):
        resolve_settings("chainer", **{name: 1})


def test_cupy_import_failure_is_reported(tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('libcublas is missing')")
    command = [sys.executable, "-m", "mixfeat_cli", "train", "--framework", "chainer", "--device", "cuda"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2 and "Chainer cannot load it (libcublas is missing)" in result.stderr
