"""Users' ports get the same verdicts with `--device cuda` as on the CPU."""

from pathlib import Path

import pytest
import torch

from parity_tests import ParityError, verify_layer, verify_model, verify_optimizer, verify_training

pytest.importorskip("chainer")

from generated_pairs import GeneratedPair, find_detectable_mutation

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
    pytest.mark.filterwarnings("ignore"),
]
DEVICE = "cuda"


def get_example_target(name):
    return f"{Path(__file__).parents[2] / 'examples'}/{name}"


def get_first_failure(verify, *arguments, **options):
    with pytest.raises(ParityError) as caught:
        verify(*arguments, **options, device=DEVICE)
    return caught.value.report.failures[0]


@pytest.mark.parametrize(("port", "method"), [("my_mixfeat.py:MixFeat", "mixfeat"), ("my_ncmn.py:NCMN1", "ncmn1")])
def test_correct_layer_agrees(port, method):
    assert verify_layer(get_example_target(port), method=method, device=DEVICE).verdict == "agrees"


def test_faulty_layer_report_is_reproducible_and_cuda_rng_is_preserved():
    def mix_with_scalar_draws(x):
        r, theta = 0.2 * torch.randn((), device=x.device), 2 * torch.pi * torch.rand((), device=x.device)
        return x + r * (theta.cos() * x + theta.sin() * x[torch.randperm(len(x), device=x.device)])

    failures = []
    for seed in (1, 2):
        torch.cuda.manual_seed(seed)
        before = torch.cuda.get_rng_state()
        failures.append(get_first_failure(verify_layer, mix_with_scalar_draws))
        assert torch.equal(torch.cuda.get_rng_state(), before)
    assert failures[0] == failures[1] and "one r and one θ" in failures[0].cause


def test_optimizer_verdicts_match_cpu():
    assert verify_optimizer("torch_port:NesterovAG", device=DEVICE).verdict == "agrees"
    assert "PyTorch's Nesterov rule" in get_first_failure(verify_optimizer, torch.optim.SGD).cause


def test_user_resnet_verdicts_match_cpu():
    assert verify_model("resnet20", get_example_target("user_resnet20.py:ResNet20"), device=DEVICE).verdict == "agrees"
    assert (
        "eps is 1e-5"
        in get_first_failure(verify_model, "resnet20", get_example_target("user_resnet20.py:with_stock_eps")).cause
    )


def test_recurrent_model_and_its_training_agree():
    reference, port, chainer_setup, torch_setup, batch = (
        get_example_target(f"sentiment.py:{name}")
        for name in ("Reference", "Port", "chainer_setup", "torch_setup", "batch")
    )
    assert verify_model(reference, port, inputs=batch, device=DEVICE).verdict == "agrees"
    assert verify_training(chainer_setup, torch_setup, inputs=batch, device=DEVICE).verdict == "agrees"


@pytest.mark.parametrize("seed", range(30))
def test_generated_pair_agrees_and_its_mutant_differs(seed):
    pair = GeneratedPair(seed)
    options = {"inputs": pair.inputs, "seed": seed}
    assert verify_model(pair.reference, pair.port, pair.input_shape, **options, device=DEVICE).verdict == "agrees"
    if (index := find_detectable_mutation(seed)) is not None:
        mutant = GeneratedPair(seed, index)
        assert get_first_failure(verify_model, mutant.reference, mutant.port, mutant.input_shape, **options)
