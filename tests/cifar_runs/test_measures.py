"""The NCMN poster's measures and Figure 7's, on inputs with known results."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

import torch_port
from cifar_runs.analyses import figure7
from cifar_runs.analyses.correlation import measure_run, read_correlation
from cifar_runs.analyses.moments import Moments
from cifar_runs.analyses.torch_moments import compute_noise_variance
from cifar_runs.common.errors import InputError
from cifar_runs.training.loop import train


def test_correlation_is_the_mean_absolute_off_diagonal_and_skips_dead_channels():
    maps = np.random.default_rng(0).standard_normal((10, 4, 3, 3)) + 5
    maps[:, 1] -= 2 * maps[:, 0]
    maps[:, 3] = 7
    moments = Moments(3)
    for batch in np.split(maps, [3]):
        moments.add_batch(batch)
    matrix = np.corrcoef(maps[:, :3].swapaxes(0, 1).reshape(3, -1))
    assert moments.compute_correlation() == pytest.approx(abs(matrix[np.triu_indices(3, 1)]).mean())


def test_snr_matches_sampled_noise():
    torch.manual_seed(0)
    conv, noise, x = torch_port.Conv(3, 4, 3, 2), torch_port.MultiplicativeNoise(0.3), torch.rand(6, 3, 5, 5)
    with torch.no_grad():
        signal, repeated_x = conv(x), x.repeat(4000, 1, 1, 1)
        sampled = signal.var((0, 2, 3), correction=0) / (conv(noise(repeated_x)) - conv(repeated_x)).square().mean(
            (0, 2, 3)
        )
        moments = Moments(3)
        moments.add_batch(signal.numpy(), compute_noise_variance(conv, x, 0.3).numpy())
    assert moments.compute_snr() == pytest.approx(sampled.mean().item(), rel=0.03)


@pytest.mark.parametrize(
    ("method", "framework"), [("vanilla", "chainer"), ("ncmn0", "torch"), ("ncmn1", "torch"), ("ncmn2", "torch")]
)
def test_all_methods_are_measured_at_same_layers(tiny_data, tiny_settings, tmp_path, method, framework):
    train(tiny_settings(model="wrn-10-0.5", method=method, epochs=1), tiny_data, tmp_path, framework, "cpu")
    result = measure_run(tmp_path, tiny_data)
    assert result == read_correlation(tmp_path)
    assert [layer["side"] for layer in result["correlation"]] == [8, 8, 8, 4, 4, 2, 2]
    assert all(0 < layer["value"] < 1 for layer in result["correlation"]) and len(result["snr"]) == 6


def test_correlation_command_groups_runs_by_settings(mixfeat_command, tmp_path):
    tiny_options = (
        "--model wrn-10-0.25 --method mn --dataset synthetic --epochs 1 --train-size 8 --test-size 8 --batch-size 8"
    )
    for index, options in enumerate(("--seed 0", "--seed 1", "--sigma 0.1")):
        mixfeat_command("train", *tiny_options.split(), *options.split(), "--out", tmp_path / str(index))
    result = mixfeat_command("correlation", tmp_path, "--figure", tmp_path / "figure.png")
    first, second = result.stdout.splitlines()
    assert "sigma=0.35" in first and "n = 2" in first and "sigma=0.1" in second and "n = 1" in second
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
    assert mixfeat_command("correlation", tmp_path, "--figure", tmp_path / "figure.png").exit_code == 2


def test_correlation_command_groups_old_and_new_configs(mixfeat_command, tmp_path):
    tiny_options = (
        "--model wrn-10-0.25 --method mn --dataset synthetic --epochs 1 --train-size 8 --test-size 8 --batch-size 8"
    )
    for seed in (0, 1):
        mixfeat_command("train", *tiny_options.split(), "--seed", seed, "--out", tmp_path / str(seed))
    config = json.loads((tmp_path / "0/config.json").read_text())
    config["data"] = {key: config["data"][key] for key in ("sha256", "official", "classes", "train_size", "test_size")}
    (tmp_path / "0/config.json").write_text(json.dumps(config))
    (line,) = mixfeat_command("correlation", tmp_path).stdout.splitlines()
    assert "n = 2" in line


def test_separation_distinguishes_linear_from_local_and_is_scale_invariant():
    points, labels = figure7.sample_checkerboard(np.random.default_rng(0), 4000)
    board = figure7.measure_separation(points, labels)
    assert board["fisher"] < 0.01 and board["same_class_neighbours"] > 85
    assert figure7.measure_separation(points @ [[100, 3], [0, 0.1]], labels) == pytest.approx(board)
    separated_points = np.random.default_rng(1).standard_normal((4000, 2)) + [4, 0] * labels[:, None]
    assert figure7.measure_separation(separated_points, labels)["fisher"] == pytest.approx(4**2 / 2, rel=0.1)


def test_figure7_uses_paired_comparison():
    vanilla = 10 * np.random.default_rng(0).standard_normal(20)
    mixfeat = vanilla + 1 + np.random.default_rng(1).standard_normal(20)
    comparison = figure7.compare_paired_seeds(list(vanilla), list(mixfeat))
    assert comparison["interval"] == pytest.approx(tuple(stats.ttest_rel(mixfeat, vanilla).confidence_interval()))
    assert comparison["interval"][0] > 0 > stats.ttest_ind(mixfeat, vanilla).confidence_interval().low
    signs = figure7.compare_paired_seeds([0, 0, 0, 0], [1, 2, 0, 3])
    assert (signs["higher"], signs["lower"], signs["sign_test_p"]) == (3, 0, pytest.approx(2 / 2**3))


def test_figure7_methods_differ_only_in_mixing():
    vanilla, unmixed = (figure7.compute_latent_spaces("torch", sigma, 3, 2)[0] for sigma in (None, 0.0))
    np.testing.assert_allclose(vanilla, unmixed, rtol=0, atol=1e-12)


def test_documented_figure7_table_matches_committed_results():
    docs = Path(__file__).parents[2] / "docs"
    record = json.loads((docs / "results/figure7/figure7.json").read_text("utf-8"))
    assert record["epochs"] == figure7.EPOCHS and len(record["seeds"]) >= 20
    vanilla, mixfeat = (figure7._flatten_measures(record[method]) for method in ("vanilla", "mixfeat"))
    for name in vanilla:
        comparison = figure7.compare_paired_seeds(vanilla[name], mixfeat[name])
        means = "{vanilla:.2f} | {mixfeat:.2f}".format(**comparison)
        gain = "{difference:+.2f} [{interval[0]:+.2f}, {interval[1]:+.2f}]".format(**comparison).replace("-", "−")
        assert f"| {name} | {means} | {gain} | {comparison['higher']} |" in (docs / "results.md").read_text("utf-8")


def test_figure7_is_the_same_in_both_frameworks(mixfeat_command, tmp_path, monkeypatch):
    monkeypatch.setattr(figure7, "_render_figure", lambda *_: {})
    outputs = []
    for name in ("torch", "chainer"):
        result = mixfeat_command(
            "reproduce", "figure7", "--framework", name, "--epochs", 2, "--seeds", 1, "--out", tmp_path / name
        )
        assert result.exit_code == 0 and "the paper has 1,200" in result.output
        outputs.append(json.loads((tmp_path / name / "figure7.json").read_text())["mixfeat"]["output"][0])
    assert outputs[0] == pytest.approx(outputs[1], abs=1e-9)
    with pytest.raises(InputError, match="other settings"):
        figure7.run_figure7_experiment(tmp_path / "torch", "torch", [0], 3)


def test_figure7_does_not_overwrite_edited_image(tmp_path):
    figure7.run_figure7_experiment(tmp_path, "torch", [0], 1)
    generated_png = (tmp_path / "figure7.png").read_bytes()
    (tmp_path / "figure7.png").write_bytes(generated_png + b"with my own arrows")
    figure7.run_figure7_experiment(tmp_path, "torch", [0], 1)
    assert (tmp_path / "figure7.png").read_bytes() == generated_png + b"with my own arrows"
    assert (tmp_path / "figure7-2/figure7.png").read_bytes() == generated_png
    assert (tmp_path / "figure7-2/figure7.pdf").read_bytes().startswith(b"%PDF")
