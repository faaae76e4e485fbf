"""Keeps an exception in diagnosis from hiding a verdict."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from parity_tests.errors import CouldNotCheck

_logger = logging.getLogger(__name__)


def suppress_errors[**P, T](fallback: Any) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a function return `fallback`, its result for an unknown cause, in place of raising an exception."""

    def wrap_function(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def call_with_fallback(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return function(*args, **kwargs)
            except CouldNotCheck:  # a user's model may reject the state or the activations that a diagnosis tries
                return fallback
            except Exception as error:
                _logger.warning("Diagnosis step %s raised %r. The verdict is unaffected.", function.__name__, error)
                return fallback

        return call_with_fallback

    return wrap_function
