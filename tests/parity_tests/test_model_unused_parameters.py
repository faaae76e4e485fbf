"""A parameter that no call uses blocks neither a verdict nor a conversion, and is always named."""

import numpy as np
import pytest
import torch
from generated_pairs import L, chainer
from small_pairs import build_port, build_reference, get_first_failure
from torch import nn

from parity_tests import verify_model
from parity_tests.checkpoints.readers import ConversionError
from parity_tests.convert import convert_checkpoint


def create_reference():
    return build_reference(lambda m, x: m.out(x), spare=L.Linear(6, 5), lazy=L.Linear(None, 7), out=L.Linear(4, 2))


def create_port(factor=1.0):
    return build_port(lambda m, x: factor * m.head(x), extra=nn.Linear(10, 3), head=nn.Linear(4, 2))


def convert_with_models(source, destination, **options):
    models = {"chainer_model": create_reference, "torch_model": create_port, "input_shape": (4,)}
    return convert_checkpoint(source, destination, **models | options)


def test_unused_parameters_are_named_in_the_verdict_line():
    line = verify_model(create_reference, create_port, (4,)).format_verdict()
    assert ": agrees." in line
    for text in ("spare (unused in Chainer)", "lazy/W (unused in Chainer)", "extra (unused in PyTorch)"):
        assert text in line
    assert "output" in get_first_failure(create_reference, lambda: create_port(2.0), (4,)).name


def test_unused_layer_does_not_take_the_counterpart_of_a_training_layer():
    reference = build_reference(
        lambda m, x: m.out(x) + (m.training_head(x * x) if chainer.config.train else 0),
        out=L.Linear(4, 2),
        old=L.Linear(4, 2),
        training_head=L.Linear(4, 2),
    )
    port = build_port(
        lambda m, x: m.head(x) + (m.auxiliary(x * x) if m.training else 0),
        head=nn.Linear(4, 2),
        auxiliary=nn.Linear(4, 2),
        legacy=nn.Linear(4, 2),
    )
    assert "legacy (unused in both models)" in verify_model(reference, port, (4,)).format_verdict()


def test_conversion_names_each_tensor_that_it_does_not_carry(tmp_path):
    reference, port = create_reference(), create_port()
    chainer.serializers.save_npz(tmp_path / "source.npz", reference)
    text = " ".join(convert_with_models(tmp_path / "source.npz", tmp_path / "port.pt"))
    assert "'spare/W', 'spare/b'" in text and "'extra.weight'" in text and "'lazy/W'" in text
    port.load_state_dict(torch.load(tmp_path / "port.pt"))
    np.testing.assert_array_equal(port.head.weight.detach(), reference.out.W.array)

    text = " ".join(convert_with_models(tmp_path / "port.pt", tmp_path / "back.npz"))
    assert "'extra.bias'. No call uses them, and they are not converted" in text
    chainer.serializers.load_npz(tmp_path / "back.npz", restored := create_reference())
    np.testing.assert_array_equal(restored.out.W.array, reference.out.W.array)


def test_conversion_carries_optimizer_state_beside_unused_parameters(tmp_path):
    def create_chainer_setup():
        model = create_reference()
        return model, chainer.optimizers.MomentumSGD(0.1).setup(model)

    def create_torch_setup():
        model = create_port()
        return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    model, optimizer = create_chainer_setup()
    optimizer.update(lambda: chainer.functions.sum(model(np.ones((2, 4), "f"))))
    chainer.serializers.save_npz(tmp_path / "model.npz", model)
    chainer.serializers.save_npz(tmp_path / "optimizer.npz", optimizer)
    setups = {"chainer_model": create_chainer_setup, "torch_model": create_torch_setup}
    convert_with_models(
        tmp_path / "model.npz", tmp_path / "port.pt", optimizer_state=tmp_path / "optimizer.npz", **setups
    )
    state = torch.load(tmp_path / "port.optimizer.pt")["state"]
    np.testing.assert_allclose(state[3]["momentum_buffer"], [2, 2], rtol=1e-6)


def test_conversion_refuses_a_used_parameter_without_counterpart(tmp_path):
    chainer.serializers.save_npz(tmp_path / "source.npz", create_reference())
    port = build_port(lambda m, x: m.gain(m.head(x)), head=nn.Linear(4, 2), gain=nn.PReLU())
    with pytest.raises(ConversionError, match=r"'gain\.weight' cannot be paired"):
        convert_with_models(tmp_path / "source.npz", tmp_path / "port.pt", torch_model=port)
