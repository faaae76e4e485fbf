"""Resolves a user's options to a run's settings: validated, and with the papers' values for those that are omitted."""

import math
import os
from typing import Any

import numpy as np

from cifar_runs.backends import load_backend
from cifar_runs.common.errors import InputError, match_choice
from cifar_runs.common.option_values import OPTION_TABLES, parse_option_table
from cifar_runs.data import DATASETS
from cifar_runs.protocol.recipes import get_default_noise_sigma, get_recipe
from cifar_runs.protocol.settings import (
    METHOD_SETTINGS,
    OPTIONS,
    RECIPE_SETTINGS,
    SETTING_TYPES_BY_NAME,
    Settings,
    UserFiles,
    check_train_size,
    get_default_augmentation,
)
from cifar_runs.training.constructor_options import (
    Part,
    create_combined_method,
    load_method_parts,
    load_model_part,
    resolve_options,
)
from cifar_runs.training.initial_weights import find_weights, read_preprocessing_settings

_TYPE_NAMES = {int: "a whole number", float: "a number", str: "a string"}


def resolve_settings(framework: str = "torch", **options: Any) -> Settings:
    """The settings for `options`, whose names are the keys of `OPTIONS`. One that is omitted or None has its default.

    `model` and `method` are built-in names or a user's `file.py:Name`, and `method` may join two with "+".
    `framework` supplies the tables of built-in ones. Raises InputError.
    """
    values = {name: option.default for name, option in OPTIONS.items()}
    values |= {
        name: _parse_option(name, value) for name, value in options.items() if value is not None or name not in values
    }
    adapter = load_backend(framework).adapter
    try:
        method_parts = load_method_parts(adapter, values["method"])
        method_options = resolve_options(method_parts, values["method_options"] or {})
        for name, value in method_options.settings.items():
            if values[name] not in (None, value):
                raise InputError(f"{name} is given twice: as {values[name]}, and as the method's option {value}.")
            values[name] = value
        method = create_combined_method(method_parts, method_options, values)
        model = load_model_part(adapter, values["model"])
        model_options = resolve_options([model], values["model_options"] or {})
        model_name, model_protocol = model.name, _check_model(model, method)
    except ValueError as error:
        raise InputError(str(error)) from None
    model_code = model.get_code(model_options.by_part[0])
    method_codes = [
        part.get_code(provided) for part, provided in zip(method_parts, method_options.by_part, strict=True)
    ]
    method_code, mixup_code = (*method_codes, None)[:2]
    initial_weights = None if values["init_from"] is None else find_weights(values["init_from"])
    dataset = match_choice("data set", values["dataset"], DATASETS)
    protocol = values["protocol"] or model_protocol
    recipe = get_recipe(protocol, model_name, method.name, dataset)

    defaults = {name: getattr(recipe, name) for name in RECIPE_SETTINGS}
    defaults |= {name: getattr(method, name) for name in METHOD_SETTINGS} | {
        "augment": get_default_augmentation(dataset)
    }
    defaults |= read_preprocessing_settings(initial_weights)
    if method.noise and not method_code:  # NCMN's σ depends on the model and the data set
        defaults["sigma"] = get_default_noise_sigma(model_name, method.name, dataset)
    values |= {name: default for name, default in defaults.items() if values[name] is None}
    values |= {"model": model_name, "method": method.name, "dataset": dataset, "protocol": protocol}
    values |= {"model_options": model_options.stored, "method_options": method_options.stored}
    values["init_from"] = initial_weights.name if initial_weights else None
    if values["train_size"] is not None:
        check_train_size(values["train_size"], values["batch_size"])
    return Settings(
        **values,
        model_sha256=model_code.sha256 if model_code else None,
        method_sha256=method_code.sha256 if method_code else None,
        init_sha256=initial_weights.sha256 if initial_weights else None,
        mixup_sha256=mixup_code.sha256 if mixup_code else None,
        model_defaults=model_options.defaults,
        method_defaults=method_options.defaults,
        files=UserFiles(model_code, method_code, initial_weights, mixup_code),
    )


def _parse_option(name: str, value: Any) -> Any:
    """`value` as config.json stores it, checked against the option's type, choices and limits."""
    if name not in OPTIONS:
        raise InputError(f"Unknown option {name!r}. Did you mean {match_choice('option', name, OPTIONS)!r}?")
    if name in OPTION_TABLES:
        return parse_option_table(name, value)
    option, expected_type = OPTIONS[name], SETTING_TYPES_BY_NAME[name]
    value = value.item() if isinstance(value, np.generic) else value
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    value = float(value) if expected_type is float and type(value) is int else value
    if type(value) is not expected_type:
        if name in ("model", "method"):
            raise InputError(f'{name} must be a built-in name or "file.py:Name", since a run records its source file.')
        raise InputError(f"{name} must be {_TYPE_NAMES.get(expected_type, expected_type.__name__)}; got {value!r:.80}.")
    if option.limits:
        lowest, highest = option.limits
        if not lowest <= value <= highest or value == math.inf:
            expected = f"from {lowest} to {highest:,}" if highest < math.inf else "finite and not negative"
            raise InputError(f"{name.replace('_', '-')} must be {expected}; got {value}.")
    return match_choice(option.noun or name, value, option.choices) if option.choices else value


def _check_model(model: Part, method: Any) -> str:
    """Return the model's default protocol. Raises ValueError if it is built in and `method` is not defined for it."""
    if model.discovery:
        return "mixfeat"
    architecture = model.adapter.mirror.parse_model(model.name)
    model.adapter.mirror.check_combination(architecture, method)
    return architecture.paper
