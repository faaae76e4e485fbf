"""Restores the attributes of a user's objects."""

import contextlib
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_CONTAINER_TYPES = (OrderedDict, dict, list, set)


def capture_objects(
    objects: Iterable[Any], restore_others: Callable[[], None], other_containers: Iterable[Any] = ()
) -> Callable[[], None]:
    """Return a function that restores each object's class and attributes, and the contents of its containers.

    It also restores the contents of `other_containers`, and calls `restore_others`.

    Running a deep copy instead would be wrong: a hook or a lambda in the copy still refers to the original's layers.
    """
    snapshots = [(item, type(item), dict(vars(item))) for item in objects]
    values = [value for _, _, attributes in snapshots for value in attributes.values()]
    containers: list[Any] = []
    for value in (value for value in (*values, *other_containers) if isinstance(value, _CONTAINER_TYPES)):
        # The built-in type's methods are used, since those of Keras's containers register the layers in them.
        base_type = next(base_type for base_type in _CONTAINER_TYPES if isinstance(value, base_type))
        containers.append((base_type, value, base_type(value)))

    def restore_objects() -> None:
        for item, original_class, attributes in snapshots:
            object.__setattr__(item, "__class__", original_class)
            vars(item).clear()
            vars(item).update(attributes)
        for base_type, container, contents in containers:
            base_type.clear(container)
            (list.extend if base_type is list else base_type.update)(container, contents)
        restore_others()

    return restore_objects


@contextlib.contextmanager
def preserve_training_mode(layer: Any) -> Iterator[None]:
    """On exit, restore the boolean attributes `train` and `training` of `layer` and its submodules."""
    with contextlib.ExitStack() as stack:
        if not inspect.isclass(layer):
            for module in layer.modules() if hasattr(layer, "named_modules") else [layer]:
                for flag in ("train", "training"):
                    if isinstance(mode := getattr(module, flag, None), bool):
                        stack.callback(setattr, module, flag, mode)
        yield
