"""Chainer's CUDA kernels, compiled as C++ and run in a loop."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cupy._arrays import _to_numpy, ndarray

_C_TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "long long", "bool": "bool"}
_HEADER = """
#define __device__
template <class A, class B> A min(A a, B b) { return a < b ? a : b; }
template <class A, class B> A max(A a, B b) { return a > b ? a : b; }
template <class A> A sqrt(A a) { return __builtin_sqrt(a); }
template <class A> A rsqrt(A a) { return 1 / sqrt(a); }
struct Indexer { long n; long size() { return n; } };
"""


class _Parameter(NamedTuple):
    name: str
    type: str
    raw: bool


def _parse_parameters(text):
    return [_Parameter(words[-1], words[-2], "raw" in words) for words in map(str.split, text.split(",")) if words]


class ElementwiseKernel:
    def __init__(self, in_params, out_params, operation, name, preamble=""):
        self.inputs, self.outputs = _parse_parameters(in_params), _parse_parameters(out_params)
        self.operation, self.name, self.preamble = operation, name, preamble

    def __call__(self, *arguments):
        parameters, values = self.inputs + self.outputs, list(_to_numpy(arguments))
        types = {name: name for name in _C_TYPES}
        for parameter, value in zip(parameters, values, strict=False):
            if isinstance(value, np.ndarray) and types.setdefault(parameter.type, value.dtype.name) != value.dtype.name:
                raise TypeError(f"Type is mismatched: {parameter.name} of {self.name} is {value.dtype}")
        shape = np.broadcast_shapes(
            *(np.shape(value) for parameter, value in zip(parameters, values, strict=False) if not parameter.raw)
        )
        values += [np.empty(shape, types[parameter.type]) for parameter in parameters[len(values) :]]
        contiguous_arrays = [
            np.array(value if parameter.raw else np.broadcast_to(value, shape), types[parameter.type], order="C")
            for parameter, value in zip(parameters, values, strict=True)
        ]
        pointers = (ctypes.c_void_p * len(contiguous_arrays))(*(array.ctypes.data for array in contiguous_arrays))
        _compile_kernel(self._generate_source(types))(ctypes.c_long(np.prod(shape, dtype=int)), pointers)
        results = values[len(self.inputs) :]
        for result, array in zip(results, contiguous_arrays[len(self.inputs) :], strict=True):
            result[...] = array
        return ndarray(results[0]) if len(results) == 1 else tuple(map(ndarray, results))

    def _generate_source(self, types):
        aliases = [f"typedef {_C_TYPES[dtype]} {name};" for name, dtype in types.items() if name != "bool"]
        names = [
            f"auto {name} = ({c_type}*) _p[{index}];" if raw else f"auto& {name} = (({c_type}*) _p[{index}])[i];"
            for index, (name, c_type, raw) in enumerate(self.inputs + self.outputs)
        ]
        loop = f"Indexer _ind{{_n}}; for (long i = 0; i < _n; i++) {{ {' '.join(names)} {{\n{self.operation};\n}} }}"
        return "\n".join([_HEADER, *aliases, self.preamble, f'extern "C" void run(long _n, void** _p) {{ {loop} }}'])


class ReductionKernel:
    """Reduces over all elements, the only form that Chainer's loss uses."""

    def __init__(self, in_params, out_params, map_expr, reduce_expr, post_map_expr, identity, name):
        ((out, c_type, _),) = _parse_parameters(out_params)
        operation = f"""
            static {c_type} a; if (i == 0) a = {identity};
            long _j = i; {c_type} b = {map_expr}; a = {reduce_expr};
            auto& {out} = _out[0]; {post_map_expr}"""
        self.kernel = ElementwiseKernel(in_params, f"raw {c_type} _out", operation, name)

    def __call__(self, *arguments):
        return self.kernel(*arguments).ravel()[0]


@functools.cache
def _compile_kernel(source):
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "kernel.so")
        command = [os.environ.get("CXX", "c++"), "-O1", "-shared", "-fPIC", "-nostdlib", "-xc++", "-", "-o", library]
        subprocess.run([*command, "-lm"], input=source, text=True, check=True)
        return ctypes.CDLL(str(library)).run
