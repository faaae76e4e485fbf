"""Builds a run's network in either framework, from built-in models and methods or a user's.

`adapter` is the framework-specific part of this: the module `adapter` of a backend.
"""

from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np

from cifar_runs.backends.shared import layer_checks
from cifar_runs.backends.shared.generators import preserve_global_generators as preserve_global_generators
from cifar_runs.backends.shared.generators import seed_global_generators
from cifar_runs.backends.shared.user_state import UserCodeInstance
from cifar_runs.common.errors import InputError
from cifar_runs.protocol.settings import Settings
from cifar_runs.protocol.streams import create_rng
from cifar_runs.user.code import Code
from cifar_runs.user.library_patches import record_library_patches, restore_patched_libraries
from cifar_runs.user.methods import FACTORY_SLOTS, combine_methods, create_method
from cifar_runs.user.models import create_model


def build_network(
    adapter: ModuleType,
    settings: Settings,
    classes: int,
    image_size: tuple[int, ...],
    device: str,
    checked: bool = True,
) -> Any:
    """The mirror's `Network` on `device`, with the initial weights that the seed determines.

    If `checked`, a user's model or layer raises InputError whenever its result has the wrong type or shape. Otherwise
    the network is for the caller's own use, and can be pickled.
    """
    restore_patched_libraries()
    if not settings.has_user_code:
        network = adapter.mirror.build_model(settings.model, classes, create_built_in_method(adapter, settings))
        return _initialize_on_device(adapter, settings, network, device)
    user_code = UserCodeInstance(settings.files.codes)
    images = np.zeros((2, 3, *image_size), "float32")
    with record_library_patches(adapter), user_code.enable_modules():
        network = _build_user_network(adapter, settings, user_code, classes, images, checked)
        network = _initialize_on_device(adapter, settings, network, device)
    user_code.record_baseline(adapter, network, device)
    if not checked:
        user_code.export_modules()
    return network


def create_built_in_method(adapter: ModuleType, settings: Settings) -> Any:
    """The mirror's `Method` for settings that have no user's method."""
    return _resolve_method(adapter, settings, None, checked=False)


def get_user_model(network: Any) -> Any:
    """The user's model inside the network that `build_network` wrapped it in."""
    return network.stem.model


def _initialize_on_device(adapter: ModuleType, settings: Settings, network: Any, device: str) -> Any:
    network = adapter.mirror.place(network, settings.dtype, device)
    if not settings.files.model:
        adapter.mirror.initialize(network, create_rng(settings.seed, "weights"))
    return network


def _build_user_network(
    adapter: ModuleType,
    settings: Settings,
    user_code: UserCodeInstance,
    classes: int,
    images: np.ndarray,
    checked: bool,
) -> Any:
    model_code = settings.files.model
    if model_code:  # first, and from seeds of its own, so that its initial weights are the same under every method
        seed_global_generators(adapter, settings.seed, "user's model import")
        factory = user_code.load_definition(model_code)
        seed_global_generators(adapter, settings.seed, "user's model")
        keyword = model_code.manifest.get("class_count_parameter")
        model = create_model(adapter, factory, classes, keyword, settings.model_options)
        layer_checks.check_is_layer(adapter, model_code.name, model)
        adapter.initialize_lazy_parameters(model, images)
    method = _resolve_method(adapter, settings, user_code, checked)
    seed_global_generators(adapter, settings.seed, "user's method")
    if model_code:
        existing_sites = list(adapter.mirror.sites(model).values())
        network = _wrap_model(adapter, model, method, model_code.name, _get_where(adapter, model, method, model_code))
        user_code.method_sites = [site for site in adapter.mirror.sites(model).values() if site not in existing_sites]
        if checked:
            layer_checks.intercept_calls(
                model,
                "__call__",
                lambda args, y: layer_checks.check_logits(adapter, settings.model, args[0], y, classes),
            )
    else:
        network = adapter.mirror.build_model(settings.model, classes, method)
    adapter.initialize_lazy_parameters(network, images)
    return network


def _resolve_method(adapter: ModuleType, settings: Settings, user_code: UserCodeInstance | None, checked: bool) -> Any:
    """The mirror's `Method`. Of a combined method, the first part gets sigma and location, and the mixup gets alpha."""
    overrides = {"method": settings.method_settings}
    if len(settings.method_parts) > 1:
        overrides["mixup"] = {"alpha": overrides["method"].pop("alpha")}
    methods = []
    for role, name in zip(overrides, settings.method_parts, strict=True):
        code, definition = getattr(settings.files, role), None
        if code and user_code:
            seed_global_generators(adapter, settings.seed, "user's method import")
            definition = user_code.load_definition(code)
        method = create_method(adapter, name, definition, settings.get_part_options(role), **overrides[role])
        methods.append(_add_layer_checks(adapter, settings, method, code, checked) if code else method)
    return combine_methods(*methods)


def _add_layer_checks(adapter: ModuleType, settings: Settings, method: Any, code: Code, checked: bool) -> Any:
    """A user's `Method`, in which each layer is checked when it is created."""
    mirror = adapter.mirror

    def add_checks(slot: str, factory: Callable[..., Any]) -> Callable[..., Any]:
        def create_layer(*arguments: Any) -> Any:
            layer = factory(*arguments)
            layer_checks.check_is_layer(adapter, method.name, layer)
            if slot == "mixup":
                layer_checks.check_is_mixup(adapter, method.name, layer)
            if isinstance(layer, mirror.MixLayer):  # training does not validate its draws, and `perturb` does
                probe_layer = factory(*arguments)
                x = adapter.as_input(np.zeros((settings.batch_size, 1, 1, 1), "float32"))
                probe_layer.perturb(x, *probe_layer.draw(x))
            if checked:
                layer_checks.intercept_calls(
                    layer, "__call__", lambda args, y: layer_checks.check_features(adapter, settings, args[-1], y)
                )
            adapter.prepare_method_layer(layer, code)
            return layer

        return create_layer

    slots = [slot for slot in FACTORY_SLOTS if getattr(method, slot)]
    return replace(method, **{slot: add_checks(slot, getattr(method, slot)) for slot in slots})


def has_classifier_to_skip(adapter: ModuleType, model: Any) -> bool:
    """Whether the model uses the default sites of `attach`, and those omit a convolutional classifier."""
    return getattr(model, "mixfeat_where", None) is None and bool(adapter.mirror.attaching.find_classifiers(model))


def _get_where(adapter: ModuleType, model: Any, method: Any, code: Code) -> Any:
    """The `where` of `attach`. A run that release 0.2.0 stored keeps the site that it had on its classifier."""
    acts_at_convolutions = method.location in (3, 4) or method.noise is adapter.mirror.MultiplicativeNoise
    if acts_at_convolutions and "skips_classifier" not in code.manifest and has_classifier_to_skip(adapter, model):
        return lambda name, layer: isinstance(layer, adapter.mirror.attaching.CONVOLUTIONS)
    return getattr(model, "mixfeat_where", None)


def _wrap_model(adapter: ModuleType, model: Any, method: Any, model_name: str, where: Any) -> Any:
    """A `Network` of only the user's model, with the method attached. It adds the loss and the mixing of labels."""
    mirror = adapter.mirror
    batch_dim = getattr(model, "mixfeat_batch_dim", 0)
    try:
        if method.noise is not None:
            noise_name = next(builtin.name for builtin in mirror.METHODS.values() if builtin.noise is method.noise)
            mirror.attach(model, method.sigma, where, batch_dim, method=noise_name)
        layers = [] if method.site is None else _attach_sites(adapter, model, method, where, batch_dim)
    except ValueError as error:
        raise InputError(
            f"{method.name} cannot be put into {model_name}: {error} "
            "(A model's attributes mixfeat_where and mixfeat_batch_dim are `where` and `batch_dim`.)"
        ) from None
    network = mirror.Network(method, {"model": model}, [{}, {}, {}], {})
    if method.join is not None or (network.mixup is not None and network.mixup.depth_count > 1):
        raise InputError(
            f"{method.name} needs to know a model's blocks or stages, so it cannot be used on {model_name}."
        )
    adapter.register_attached_layers(network, layers)
    return network


def _attach_sites(adapter: ModuleType, model: Any, method: Any, where: Any, batch_dim: int) -> list[Any]:
    """`attach` selects the layers and installs its hooks. The method's layers then replace those that it attached."""
    if where is None and method.location in (1, 2):
        where = adapter.BATCH_NORMS
    existing_sites = set(adapter.mirror.sites(model).values())
    acts_on_input = method.location in (1, 3)
    adapter.mirror.attach(model, None, where, batch_dim, method="mn" if acts_on_input else "mixfeat")
    new_sites = set(adapter.mirror.sites(model).values()) - existing_sites
    hosts = [host for host in adapter.get_named_layers(model).values() if getattr(host, "mixfeat", None) in new_sites]
    for host in hosts:
        host.mixfeat = method.site(method.alpha if method.sigma is None else method.sigma)
        if batch_dim:
            host.mixfeat.batch_dim = batch_dim
    return [host.mixfeat for host in hosts]
