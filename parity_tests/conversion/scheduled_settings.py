"""The hyperparameters at which a trainer snapshot resumes. Its extensions store them, and its optimiser does not."""

import math
import re

from parity_tests.backends.optimizer_state import ChainerOptimizer
from parity_tests.checkpoints.model_state import format_names
from parity_tests.checkpoints.readers import Checkpoint, ConversionError

_LAST_VALUE_KEY = re.compile(r"extensions/([^/]+)/_last_value")
_OPTIMIZER_KEY = re.compile(r"updater/optimizer:[^/]+/t")
_EXTENSION_PREFIX = "extensions/"


def restore_scheduled_settings(checkpoint: Checkpoint, optimizer: ChainerOptimizer) -> str | None:
    """Give `optimizer` the values that the snapshot's extensions would set. Return a message if any changed."""
    if not any(map(_OPTIMIZER_KEY.fullmatch, checkpoint.names)):  # it is not a trainer snapshot
        return None
    if optimizer.model.schedule is None:
        return _restore_learning_rate(checkpoint, optimizer)
    try:
        changed_values = optimizer.resume_schedule(
            {
                name.removeprefix(_EXTENSION_PREFIX): checkpoint.read_array(name)
                for name in checkpoint.names
                if name.startswith(_EXTENSION_PREFIX) and name.split("/")[1] in optimizer.get_named_extensions()
            }
        )
    except KeyError as error:
        raise ConversionError(
            f"The snapshot has no {_EXTENSION_PREFIX}{error.args[0]}. "
            "Set the `name` of the setup's extension to the one that it had in the trainer."
        ) from None
    settings = ", ".join(f"{key}={value:g}" for key, value in changed_values.items())
    return f"Training resumes at {settings}, which the schedule had reached." if settings else None


def _restore_learning_rate(checkpoint: Checkpoint, optimizer: ChainerOptimizer) -> str | None:
    """A snapshot stores each extension's last value, but neither the attribute nor the optimiser that it was for."""
    settings = optimizer.optimizer.hyperparam.get_dict()
    lr_key = "lr" if "lr" in settings else "alpha"
    values = {
        match[1]: float(checkpoint.read_array(match[0]))
        for match in map(_LAST_VALUE_KEY.fullmatch, checkpoint.names)
        if match
    }
    other_settings = [value for key, value in settings.items() if key != lr_key and isinstance(value, float) and value]
    rates = {
        name: value for name, value in values.items() if not any(math.isclose(value, other) for other in other_settings)
    }
    if all(math.isclose(rate, settings.get(lr_key, math.nan), rel_tol=1e-6) for rate in rates.values()):
        return None
    optimizer_count = sum(bool(_OPTIMIZER_KEY.fullmatch(name)) for name in checkpoint.names)
    rate = next(iter(rates.values()))
    # A value above the setup's lr may be a momentum, and a single extension may belong to another optimiser.
    if len(set(rates.values())) > 1 or len(rates) < optimizer_count or not rate < settings.get(lr_key, -math.inf):
        described = format_names([f"{name} ({value:g})" for name, value in rates.items()])
        raise ConversionError(
            f"The snapshot holds the last values of {described}, but not which hyperparameter each of them sets. "
            "Have the Chainer setup return (model, optimiser, schedule), with this optimiser's extensions."
        )
    optimizer.set_hyperparameters({lr_key: rate})
    return (
        f"Training resumes at {lr_key}={rate:g}, the last value of the snapshot's {next(iter(rates))}, and not at the "
        f"setup's {settings[lr_key]:g}. If that extension sets something else, have the Chainer setup return it too."
    )
