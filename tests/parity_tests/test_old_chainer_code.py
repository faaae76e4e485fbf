"""Chainer code of 2018 loads unchanged, and Chainer 1's API gets the change to make."""

import numpy as np
import pytest
from torch import nn

from parity_tests import CouldNotCheck, verify_model, verify_optimizer

pytest.importorskip("chainer_ref")

import chainer.links as L

HEADER = """
import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from torch import nn
"""
REFERENCE = """
{module_level}

class Reference(L.Linear):
    def __init__(self):
        super().__init__(4, 2)
        {constructor}

    def __call__(self, x):
        {forward}
        return super().__call__(x)


class Port(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x):
        {port_forward}
        return super().forward(x)
"""


@pytest.fixture
def verify_source(tmp_path):
    def write_and_verify(**statements):
        statements = dict.fromkeys(("module_level", "constructor", "forward", "port_forward"), "pass") | statements
        path = tmp_path / "net.py"
        path.write_text(HEADER + REFERENCE.format(**statements))
        return verify_model(f"{path}:Reference", f"{path}:Port", (4,))

    return write_and_verify


@pytest.mark.parametrize("location", ["module_level", "constructor", "forward"])
def test_numpy_aliases_exist_in_reference(location, verify_source):
    statement = "assert np.zeros(1, np.int).dtype == int and np.float is float and np.product([2, 3]) < np.Inf"
    assert verify_source(**{location: statement}).verdict == "agrees"
    assert not hasattr(np, "int")


def test_numpy_aliases_exist_in_imported_module(tmp_path, verify_source):
    (tmp_path / "indexing.py").write_text("from numpy import int as index_type")
    assert verify_source(forward="import indexing").verdict == "agrees"


def test_numpy_aliases_exist_in_reference_passed_as_class():
    class Reference(L.Linear):
        def __call__(self, x):
            return super().__call__(x)[:, np.arange(2).astype(np.int)]

    assert verify_model(Reference(4, 2), nn.Linear(4, 2), (4,)).verdict == "agrees"


def test_numpy_aliases_are_absent_in_port(verify_source):
    with pytest.raises(CouldNotCheck, match="PyTorch model raised AttributeError"):
        verify_source(port_forward="np.int")


def test_numpy_aliases_are_absent_in_library_that_reference_calls(verify_source):
    library_code = "compile('hasattr(np, \"int\")', '/lib/site-packages/library.py', 'eval')"
    assert (
        verify_source(forward=f"assert not eval({library_code}, dict(np=np, __name__='library'))").verdict == "agrees"
    )


def test_caffe_model_is_loaded(tmp_path):
    from chainer.links.caffe import CaffeFunction
    from chainer.links.caffe.protobuf3 import caffe_pb2

    network, weight = caffe_pb2.NetParameter(), np.arange(8, dtype=np.float32).reshape(2, 4)
    layer = network.layer.add(name="fc", type="InnerProduct", bottom=["x"], top=["y"])
    layer.inner_product_param.num_output, layer.inner_product_param.bias_term = 2, False
    layer.blobs.add(data=weight.ravel().tolist()).shape.dim.extend(weight.shape)
    (tmp_path / "net.caffemodel").write_bytes(network.SerializeToString())
    x = np.ones((1, 4), np.float32)
    (y,) = CaffeFunction(str(tmp_path / "net.caffemodel"))({"x": x}, ["y"])
    np.testing.assert_array_equal(y.array, x @ weight.T)


@pytest.mark.parametrize(
    ("location", "statement", "change"),
    [
        ("module_level", "from chainer import FunctionSet", "replace FunctionSet with chainer.Chain"),
        ("constructor", "F.Linear(4, 2)", "replace F.Linear with chainer.links.Linear"),
        ("constructor", "L.Linear(4, 2, wscale=2)", "initialW="),
        ("constructor", "L.Convolution2D(4, 2, 1, wscale=2)", "initialW="),
        ("constructor", "L.Linear(4, 2, bias=1)", "initial_bias="),
        ("constructor", "L.Convolution2D(4, 2, 1, bias=1)", "initial_bias="),
        ("forward", "F.dropout(x, train=False)", "remove the argument train"),
        ("forward", "L.BatchNormalization(4)(x, test=True)", "remove the argument test"),
        ("forward", "chainer.Variable(np.ones(1), volatile=True)", "remove volatile"),
    ],
)
def test_chainer_1_api_gets_change_to_make(location, statement, change, verify_source):
    with pytest.raises(CouldNotCheck, match=f"Chainer 1's API, .*{change}"):
        verify_source(**{location: statement})


def test_other_error_gets_no_chainer_1_hint(verify_source):
    with pytest.raises(CouldNotCheck) as caught:
        verify_source(constructor="F.missing_function")
    assert "Chainer 1" not in str(caught.value)


def test_lazy_link_shows_the_errors_of_both_calling_conventions():
    class Reference(L.Linear):
        def __call__(self, x):
            raise KeyError("for an array") if isinstance(x, np.ndarray) else IndexError("for a Variable")

    with pytest.raises(CouldNotCheck, match=r"(?s)IndexError.*Called with NumPy arrays.*for an array"):
        verify_model(Reference(None, 2), nn.Linear(4, 2), (4,))


def test_numpy_aliases_exist_in_reference_optimizer(tmp_path):
    path = tmp_path / "rules.py"
    functions = (
        "def create_reference():\n    return chainer.optimizers.SGD(np.float(RATE))\nfrom torch.optim import SGD"
    )
    path.write_text(f"{HEADER}RATE = np.float(0.1)\n{functions}")
    assert verify_optimizer(f"{path}:SGD", chainer=f"{path}:create_reference").verdict == "agrees"
