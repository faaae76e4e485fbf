"""A wrapper of a NumPy array. Like CuPy's array, it rejects NumPy operands and implicit conversion."""

import functools

import numpy as np

from cupy import cuda


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    device = cuda.Device(0)

    def __init__(self, values):
        self._values = np.asarray(values)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return wrap_numpy_function(getattr(ufunc, method))(*inputs, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        return wrap_numpy_function(function)(*args, **kwargs)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._values, name)
        return wrap_numpy_function(value) if callable(value) else _from_numpy(value)

    def __getitem__(self, index):
        return ndarray(self._values[_to_numpy(index, is_index=True)])

    def __setitem__(self, index, value):
        self._values[_to_numpy(index, is_index=True)] = _to_numpy(value)

    def __len__(self):
        return len(self._values)

    def __bool__(self):
        return bool(self._values)

    def __int__(self):
        return int(self._values)

    def __float__(self):
        return float(self._values)

    def get(self, stream=None):
        return self._values.copy()

    def set(self, array, stream=None):
        self._values[...] = array

    def reduced_view(self):
        return self

    def scatter_add(self, index, values):
        np.add.at(self._values, _to_numpy(index, is_index=True), _to_numpy(values))

    def __mul__(self, other):
        is_variable = getattr(other, "__array_priority__", 0) > 100  # CuPy leaves the product to Chainer's Variable
        return NotImplemented if is_variable else super().__mul__(other)


def asarray(values, dtype=None):
    return ndarray(np.asarray(values._values, dtype) if isinstance(values, ndarray) else np.array(values, dtype))


def wrap_numpy_function(function):
    """Make `function` take and return fake CuPy arrays. As in CuPy, a scalar result is an array too."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*_to_numpy(args), **{name: _to_numpy(value) for name, value in kwargs.items()})
        out = kwargs.get("out")
        return _from_numpy(result) if out is None else out[0] if isinstance(out, tuple) else out

    return wrapper


def _to_numpy(value, is_index=False):
    if isinstance(value, np.ndarray) and not is_index:  # CuPy does copy an index to the GPU
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, tuple | list):
        return type(value)(_to_numpy(item, is_index) for item in value)
    return value._values if isinstance(value, ndarray) else value


def _from_numpy(value):
    if isinstance(value, tuple | list):
        return type(value)(map(_from_numpy, value))
    return ndarray(value) if isinstance(value, np.ndarray | np.generic) else value
