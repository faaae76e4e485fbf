"""The arguments of this directory's tests under pytest. `mixfeat verify` supplies the same ones in suite.py."""

import pytest

from parity_tests.backends.base import Backend
from parity_tests.backends.registry import get_backend
from parity_tests.strategies import PARAMETER_VALUES


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    for name in sorted(PARAMETER_VALUES.keys() & set(metafunc.fixturenames)):
        metafunc.parametrize(name, PARAMETER_VALUES[name])


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request: pytest.FixtureRequest) -> str:
    return request.param


def _get_backend_or_skip(framework: str, device: str) -> Backend:
    pytest.importorskip("chainer_ref" if framework == "chainer" else framework)
    if device != "cpu" and not get_backend(framework).has_gpu:
        pytest.skip("needs CUDA and CuPy")
    return get_backend(framework, device)


@pytest.fixture(scope="session")
def reference(device: str) -> Backend:
    return _get_backend_or_skip("chainer", device)


@pytest.fixture(scope="session")
def port(device: str) -> Backend:
    return _get_backend_or_skip("torch", device)


@pytest.fixture(scope="session", params=["chainer", "torch"])
def backend(request: pytest.FixtureRequest, device: str) -> Backend:
    """The reference's and the port's in turn."""
    return _get_backend_or_skip(request.param, device)
