"""`verify_model` with Flax models."""

import contextlib

import pytest

pytest.importorskip("flax")

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import linen, nnx, serialization
from flax_pairs import CORRECT_PAIRS, IMAGE, WRONG_PAIRS, build_nnx_cnn, build_nnx_mlp, build_torch_cnn, build_torch_mlp

from parity_tests import CouldNotCheck, ParityError, verify_model
from parity_tests.backends.patching.jax_trace import evaluate_with_numpy
from parity_tests.convert import convert_checkpoint

DEFAULT_PAIRS = ("cnn", "jit", "custom_vjp", "mixfeat", "raw parameters", "reference flattens channels-last")


def verify_pair(reference, port, shape, **options):
    return verify_model(torch_model=reference, flax_model=port, input_shape=shape, **options)


def mark_full(names, default_names):
    return [pytest.param(name, marks=() if name in default_names else pytest.mark.full) for name in names]


@pytest.mark.parametrize("name", mark_full(CORRECT_PAIRS, DEFAULT_PAIRS))
def test_correct_port_agrees(name):
    assert verify_pair(*CORRECT_PAIRS[name]).verdict == "agrees"


EXPECTED_TEXTS = {
    "same padding": ["0 ↔ layers.0: at inference", "SAME"],
    "eps": ["1 ↔ layers.1", "eps is 0.001"],
    "activation": ["input of 7 ↔ layers.7", "leaky_relu"],
    "dropout rate": ["rate is 0.4"],
    "biased variance": ["1 ↔ BatchNorm_0", "biased"],
    "custom_vjp": ["gradient is 2 times"],
    "fixed key": ["repeat an earlier one"],
    "reused key": ["split the key"],
    "gru bias": ["bias_hh"],
    "lstm gate": ["at inference"],
    "sigma": ["σ is about"],
}


@pytest.mark.parametrize("name", mark_full(WRONG_PAIRS, ("activation", "biased variance", "custom_vjp", "fixed key")))
def test_wrong_port_differs_with_location_and_cause(name):
    with pytest.raises(ParityError) as error:
        verify_pair(*WRONG_PAIRS[name])
    for text in EXPECTED_TEXTS[name]:
        assert text in str(error.value)


@pytest.mark.full
def test_flax_reference_measures_tolerances_and_locates_fault():
    assert (
        verify_model(reference_model=build_nnx_cnn, flax_model=build_nnx_cnn, input_shape=(6, 6, 3)).verdict == "agrees"
    )
    with pytest.raises(ParityError, match="gelu; the reference has relu"):
        verify_model(
            reference_model=build_nnx_cnn,
            flax_model=lambda rngs: build_nnx_cnn(rngs, activation=nnx.gelu),
            input_shape=(6, 6, 3),
        )


def test_nnx_instance_is_restored():
    with evaluate_with_numpy():
        model = build_nnx_cnn(nnx.Rngs(0))
    model.eval()
    arrays = jax.tree.leaves(nnx.state(model))
    verify_pair(build_torch_cnn, model, IMAGE)
    assert all(before is after for before, after in zip(arrays, jax.tree.leaves(nnx.state(model)), strict=True))
    assert model.layers[1].use_running_average


def build_stacked_layers():
    return linen.vmap(linen.Dense, {"params": 0}, {"params": True}, 1, 1)(2)


@pytest.mark.parametrize(
    ("reference", "port", "shape", "reason"),
    [
        (build_torch_mlp, lambda rngs: build_nnx_mlp(rngs, dtype=jnp.bfloat16), (5,), "computes in bfloat16"),
        (build_torch_mlp, lambda rngs: build_nnx_mlp(rngs, np.tanh), (5,), "TracerArrayConversionError"),
        (build_torch_mlp, lambda rngs: (build_nnx_mlp(rngs), object()), (5,), "can be neither checked nor converted"),
        (build_torch_mlp, build_stacked_layers, (3, 5), "several layers in one array"),
    ],
)
def test_untraceable_port_cannot_be_checked(reference, port, shape, reason):
    with pytest.raises(CouldNotCheck, match=reason):
        verify_pair(reference, port, shape)


@pytest.mark.full
@pytest.mark.parametrize("name", ["decoder", "gru", "bidirectional", "raw parameters"])
def test_converted_linen_weights_give_reference_outputs_on_xla(name, tmp_path):
    build_reference, build_port, shape = CORRECT_PAIRS[name]
    reference, source, destination = build_reference().eval(), tmp_path / "model.pt", tmp_path / "model.msgpack"
    torch.save(reference.state_dict(), source)
    convert_checkpoint(source, destination, torch_model=build_reference, flax_model=build_port, input_shape=shape)
    x = torch.randn(2, *shape)
    expected = reference(x).detach()
    x, expected = (array.movedim(1, 3) if array.ndim == 4 else array for array in (x, expected))
    variables = serialization.msgpack_restore(destination.read_bytes())
    y = jax.jit(lambda x: build_port().apply(variables, x, train=False))(x.numpy())
    np.testing.assert_allclose(y, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("edit_variables", "reason"),
    [
        (lambda params: {"params": params}, None),
        (lambda params: params, None),
        (lambda params: {"step": 3, "params": params, "opt_state": {"0": {"mu": params}}}, None),
        (lambda params: {"params": {"kernel": params["kernel"]}}, "lacks the Flax model's variable params/bias"),
        (lambda params: {"params": params | {"scale": np.ones(2)}}, "params/scale, which the Flax model lacks"),
        (lambda params: {"params": params | {"kernel": params["kernel"].T}}, r"has shape \(2, 5\)"),
    ],
)
def test_linen_checkpoint_is_read_or_rejected(edit_variables, reason, tmp_path):
    path = tmp_path / "model.msgpack"
    path.write_bytes(serialization.msgpack_serialize(edit_variables({"kernel": np.ones((5, 2)), "bias": np.ones(2)})))
    with pytest.raises(CouldNotCheck, match=reason) if reason else contextlib.nullcontext():
        assert verify_pair(torch.nn.Linear(5, 2), linen.Dense(2), (5,), flax_weights=path).verdict == "agrees"


@pytest.mark.full
def test_orbax_checkpoint_of_nnx_state_is_read(tmp_path):
    import orbax.checkpoint

    model, reference = nnx.Linear(5, 2, rngs=nnx.Rngs(0)), torch.nn.Linear(5, 2)
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(model))
    convert_checkpoint(
        tmp_path / "state", tmp_path / "model.pt", torch_model=reference, flax_model=model, input_shape=(5,)
    )
    np.testing.assert_array_equal(torch.load(tmp_path / "model.pt")["weight"], np.asarray(model.kernel[...]).T)
