"""Errors that a command reports as one message, without a traceback."""

import difflib
import errno
import re
from collections.abc import Iterable

# PyTorch's CPU allocator, the CUDA runtime and the CUDA libraries raise a plain RuntimeError.
_ALLOCATION_FAILURE = re.compile(
    r"out of memory|can't allocate memory|DefaultCPUAllocator: not enough memory|_STATUS_\w*ALLOC\w*_FAILED|bad_alloc"
)


class InputError(ValueError):
    """An option, file or other input is invalid. The message names the input and the cause.

    >>> import cifar_runs
    >>> try:
    ...     cifar_runs.train(dataset="synthetic", epochs=0)
    ... except cifar_runs.InputError as error:
    ...     print(error)
    epochs must be from 1 to 1,000,000; got 0.
    """


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` is an allocation failure on the host or a GPU, or an InputError that was raised for one."""
    if isinstance(error, InputError):
        return error.__context__ is not None and is_out_of_memory(error.__context__)
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, RuntimeError):
        return bool(_ALLOCATION_FAILURE.search(str(error)))
    return isinstance(error, MemoryError)  # the base class of NumPy's and CuPy's


def match_choice(kind: str, value: str, choices: Iterable[str]) -> str:
    """The element of `choices` that equals `value`, ignoring case and separators: CIFAR-10 is cifar10.

    Raises:
        InputError: No element matches. `kind` names the option in the message.
    """
    choices_by_key = {_normalize_name(choice): choice for choice in choices}
    key = _normalize_name(value)
    if key in choices_by_key:
        return choices_by_key[key]
    close_keys = difflib.get_close_matches(key, choices_by_key, n=1)
    hint = f" Did you mean {choices_by_key[close_keys[0]]!r}?" if close_keys else ""
    raise InputError(f"Unknown {kind} {value!r}.{hint} Choose from: {', '.join(choices_by_key.values())}.")


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
