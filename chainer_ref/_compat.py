"""Lets Chainer 4.4.0 and 7.8.1 import with current versions of Python, NumPy and CuPy.

It restores names that were removed, and never changes Chainer's arithmetic.
"""

import importlib.util
import sys
import types
import warnings
from typing import Any

import numpy as np

from chainer_ref._caffe import CaffeSchemaImporter

if importlib.util.find_spec("chainer") is None:
    # Chainer's setup.py imports pkg_resources, which newer setuptools has dropped.
    raise ModuleNotFoundError(
        "This needs Chainer, which a plain install leaves out. Install it with:\n\n"
        '    python -m pip install "setuptools<80" wheel && '
        "python -m pip install --no-build-isolation chainer==4.4.0",
        name="chainer",
    )

# Its start-up check only prints warnings, and imports numpy.distutils, which Python 3.12 lacks.
_environment_check = types.ModuleType("chainer._environment_check")
vars(_environment_check)["check"] = lambda: None
sys.modules.setdefault("chainer._environment_check", _environment_check)

# 4.4.0 takes ufuncs from cupy.core, which is gone, and then reports "no CUDA". NumPy's ufuncs dispatch to CuPy.
sys.modules.setdefault("chainer.backends.cuda_fusion", np)

sys.meta_path.insert(0, CaffeSchemaImporter())

# Its advice to reinstall CuPy cannot help: CuPy 14 has no cuDNN.
warnings.filterwarnings("ignore", "cuDNN is not enabled")

_REMOVED_FROM_NUMPY = {
    "sctypes": {
        "int": [np.int8, np.int16, np.int32, np.int64],
        "float": [np.float16, np.float32, np.float64],
    },
    "asscalar": lambda array: array.item(),
    **{builtin.__name__: builtin for builtin in (int, float, complex, object, str)},
    **dict.fromkeys(("Inf", "Infinity", "infty", "PINF"), np.inf),
    **dict.fromkeys(("NaN", "NAN"), np.nan),
    "NINF": -np.inf,
    "unicode": str,
    "float_": np.float64,
    "complex_": np.complex128,
    "string_": np.bytes_,
    "unicode_": np.str_,
    "bool8": np.bool_,
    "alltrue": np.all,
    "sometrue": np.any,
    "product": np.prod,
    "cumproduct": np.cumprod,
    "round_": np.round,
}
_original_numpy_getattr = vars(np)["__getattr__"]


def is_chainer_frame(frame: types.FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith("chainer"))


needs_removed_names = is_chainer_frame  # the verifier replaces it while a user's reference runs


def _get_numpy_attribute(name: str) -> Any:
    """Resolve NumPy's removed names for Chainer and its libraries only. Other callers see NumPy unchanged."""
    if name in _REMOVED_FROM_NUMPY and needs_removed_names(sys._getframe(1)):
        return _REMOVED_FROM_NUMPY[name]
    return _original_numpy_getattr(name)


vars(np)["__getattr__"] = _get_numpy_attribute
