"""ND-Adam on float16 parameters, in both frameworks."""

import chainer
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import chainer_ref
import torch_port


def run_step(package, dtype, step_count):
    """Return the state after one step with gradients whose squares underflow in float16."""
    model = package.place(package.Linear(2, 2), dtype)
    optimizer = torch_port.NDAdam(model.parameters()) if package is torch_port else chainer_ref.NDAdam().setup(model)
    state = package.get_state(model, optimizer) | {"weight": np.array([[1.0, 0.0], [0.0, -1.0]])}
    package.set_state(model, state | {"weight/t": np.array(step_count), "bias/t": np.array(step_count)}, optimizer)
    if package is torch_port:
        (2**-14 * model(torch.ones(1, 2, dtype=model.weight.dtype))).sum().backward()
        optimizer.step()
    else:
        optimizer.update(lambda: chainer.functions.sum(2**-14 * model(np.ones((1, 2), dtype))))
    return package.get_state(model, optimizer)


@pytest.mark.parametrize("step_count", [0, 2048])
@pytest.mark.parametrize("package", [chainer_ref, torch_port])
def test_float16_step_is_the_rounded_float32_step(package, step_count):
    actual, expected = (run_step(package, dtype, step_count) for dtype in ("float16", "float32"))
    assert actual["weight/t"].item() == step_count + 1
    for name, array in expected.items():
        assert_allclose(actual[name], array if "/" in name else array.astype("float16"), rtol=1e-6, err_msg=name)
