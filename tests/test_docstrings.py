"""Each public function and class of the mirrors explains its arguments and its result, with an example that runs."""

import doctest
import inspect
import re

import pytest

import chainer_ref
import torch_port

PUBLIC_OBJECTS = [
    pytest.param(package, getattr(package, name), id=f"{package.__name__}.{name}")
    for package in (chainer_ref, torch_port)
    for name in package.__all__
    if callable(getattr(package, name))
]


def get_docstring(public_object):
    """Return the object's own docstring. `inspect.getdoc` would fall back on a base class's."""
    return inspect.cleandoc(public_object.__doc__ or "")


def get_docstring_section(public_object, title):
    match = re.search(rf"^{title}:\n((?: .*\n?)+)", get_docstring(public_object), re.MULTILINE)
    return match[1] if match else ""


def list_parameters(package, public_object):
    function = public_object.__init__ if inspect.isclass(public_object) else public_object
    if not function.__module__.startswith(package.__name__):  # a constructor inherited from the framework
        return []
    return [name for name in inspect.signature(function).parameters if name != "self"]


def has_return_value(package, public_object):
    if inspect.isclass(public_object):
        return issubclass(public_object, package.layers.Layer)
    return inspect.signature(public_object).return_annotation is not None


@pytest.mark.parametrize(("package", "public_object"), PUBLIC_OBJECTS)
def test_docstring_describes_arguments_and_return_value(package, public_object):
    assert re.findall(r"^    (\w+): \S", get_docstring_section(public_object, "Args"), re.MULTILINE) == list_parameters(
        package, public_object
    )
    assert bool(get_docstring_section(public_object, "Returns")) == has_return_value(package, public_object)


@pytest.mark.parametrize(("package", "public_object"), PUBLIC_OBJECTS)
def test_docstring_example_passes(package, public_object):
    parser = doctest.DocTestParser()
    assert parser.get_examples(get_docstring(public_object))
    example = parser.get_doctest(
        f"{package.__doc__}\n{get_docstring(public_object)}", {}, public_object.__name__, None, None
    )
    assert doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(example).failed == 0
