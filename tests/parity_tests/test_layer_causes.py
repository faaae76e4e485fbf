"""A small or shrinking error of a mixing layer gets a cause only if that cause reproduces it."""

import pytest
import torch
import wrong_layers as wrong

from parity_tests import ParityError, verify_layer


def diagnose_port(port):
    with pytest.raises(ParityError) as caught:
        verify_layer(port)
    return caught.value.report.failures[0].cause or "unknown"


@pytest.mark.parametrize(
    ("transform", "expected_cause"),
    [
        (lambda y: y.clamp(-1.5, 1.5), "its output is clamped"),
        (lambda y: y.bfloat16().float(), "rounded to float16 or bfloat16"),
        (lambda y: y.half().float(), "rounded to float16 or bfloat16"),
        (lambda y: 0.9 * y, "unknown"),
        (lambda y: 1.001 * y, "unknown"),
        (lambda y: y + 1e-4, "unknown"),
    ],
)
def test_cause_of_a_transformed_output(transform, expected_cause):
    def mix_samples(x: torch.Tensor, a, b, perm):
        return transform(x + a.view(-1, 1, 1, 1) * x + b.view(-1, 1, 1, 1) * x[perm])

    assert expected_cause in diagnose_port(mix_samples)


@pytest.mark.parametrize(
    ("transform", "expected_cause"), [(lambda gx: 1.001 * gx, "unknown"), (lambda gx: gx + 1e-4, "not linear")]
)
def test_small_error_of_backward_is_not_attributed_to_precision(transform, expected_cause):
    port = wrong.with_backward(lambda _, *arguments: transform(wrong.compute_eq2_gradient(*arguments)))
    assert expected_cause in diagnose_port(port)
