import numpy as np
import pytest
from scipy import stats

from parity_tests.comparison import significance
from parity_tests.methods import sampler_checks
from parity_tests.methods.distributions import METHODS, get_distribution
from parity_tests.methods.permutation_checks import _compute_fixed_point_pmf
from parity_tests.methods.recovery import DrawSample


def test_binomial_tail_matches_scipy():
    counts = np.arange(-1, 13)
    np.testing.assert_allclose(
        significance.compute_binomial_tail(counts, 10, 0.3), stats.binom.sf(counts - 1, 10, 0.3), 1e-12
    )


def test_fixed_points_follow_the_rencontres_numbers():
    np.testing.assert_allclose(_compute_fixed_point_pmf(4, 1), np.array([9, 8, 6, 0, 1]) / 24, 0, 1e-15)
    assert _compute_fixed_point_pmf(64, 400) @ np.arange(900) == pytest.approx(400)


def test_nan_p_value_differs():
    assert significance.evaluate_findings("", 1, [significance.Finding(float("nan"), "")]).status == "differs"


@pytest.mark.parametrize("method", [method for method in METHODS if method not in ("gaussian", "input-mixfeat")])
def test_p_values_of_correct_sampler_are_calibrated(method, monkeypatch):
    """The false positive rate is too small to observe, so this checks that under 1% of p-values are below 0.01."""
    p_values = []

    def evaluate_findings(name, draws, findings):
        p_values.extend(finding.p_value for finding in findings)
        return significance.evaluate_findings(name, draws, findings)

    monkeypatch.setattr(sampler_checks, "evaluate_findings", evaluate_findings)
    distribution, rng = get_distribution(method), np.random.default_rng(0)
    for shape in [(12, 1), (34, 2), (40, 7), (8, 16), (24, 64)] * 8:
        assert all(
            check.status == "agrees"
            for check in sampler_checks.check_sampler(
                DrawSample.from_simulation(distribution, rng, shape), distribution, rng
            )
        )
    assert len(p_values) > 400
    assert np.mean(np.array(p_values) < 0.01) < 0.01
