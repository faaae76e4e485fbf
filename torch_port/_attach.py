"""Installs an attached layer in a module's call and removes it again, without changing its type or state_dict keys.

The layer is the module's child `mixfeat`, so it follows `train()`, `eval()`, copies and pickles. Pickled models
refer by name to the hooks, `_call`, `_replica`, `_refuse_replica` and the members of `_NCMNSite`.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from torch_port._sync_batch_norm import get_class_forward
from torch_port._where import CONVOLUTIONS
from torch_port._wrapping import run_batch_norm

Placement = Literal["after", "before", "within"]

_NCMN_ROLES = {1: ("bn",), 2: ("conv", "bn"), 4: ("conv1", "bn1", "conv2", "bn2")}


def install_site(modules: list[nn.Module], layer: nn.Module, placement: Placement) -> None:
    """Apply `layer` to the output of a module ("after"), to its first input ("before"), or as NCMN ("within")."""
    host = modules[-1]
    layer.training = host.training
    host.add_module("mixfeat", layer)
    if placement == "within":
        _install_ncmn(modules, layer)
        return
    _clear_compiled_code(host)
    if placement == "after":
        host.register_forward_hook(_mix_output)
    else:
        host.register_forward_pre_hook(_perturb_input)


def _install_ncmn(modules: list[nn.Module], layer: nn.Module) -> None:
    """Make `modules` compute the NCMN `layer`, without moving them out of their parents."""
    layer._modules.clear()  # as its children, they would appear twice in the state_dict
    vars(layer).update(zip(_NCMN_ROLES[len(modules)], modules, strict=True))
    first, bn = modules[0], modules[-1]
    site = _NCMNSite(bn, starts_earlier=first is not bn)
    vars(bn).update(forward=site.forward, _replicate_for_data_parallel=_refuse_replica)
    if first is not bn:
        _clear_compiled_code(first)
        first.register_forward_pre_hook(site.keep_input)


def get_layer(module: nn.Module) -> Any:
    """Return the layer that is attached to `module`, or None."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    is_site = _mix_output in hooks or _perturb_input in hooks or has_ncmn_forward(module)
    return module._modules.get("mixfeat") if is_site else None


def has_ncmn_forward(module: nn.Module) -> bool:
    return _is_ncmn_site_method(module.forward)


def is_ncmn_host(module: nn.Module) -> bool:
    """Return whether NCMN was installed at `module`, even if its forward has been replaced since."""
    return vars(module).get("_replicate_for_data_parallel") is _refuse_replica


def find_ncmn_host(module: nn.Module) -> nn.Module | None:
    """Return the last BatchNorm of the NCMN-1 or -2 site that starts at `module`, or None."""
    hooks: list[Any] = [hook for hook in module._forward_pre_hooks.values() if _is_ncmn_site_method(hook)]
    return hooks[0].__self__.bn if hooks else None


def remove_site(module: nn.Module) -> None:
    """Undo the changes of `install_site` to `module`."""
    site_hooks = [
        (hooks, key)
        for hooks in (module._forward_hooks, module._forward_pre_hooks)
        for key, hook in hooks.items()
        if hook in (_mix_output, _perturb_input) or _is_ncmn_site_method(hook)
    ]
    if not site_hooks and not is_ncmn_host(module):
        return
    module._modules.pop("mixfeat", None)
    for hooks, key in site_hooks:
        del hooks[key]
    forward = vars(module).get("forward")
    if isinstance(forward, functools.partial) and forward.func is _call:
        module.forward = forward.args[0]
    elif _is_ncmn_site_method(forward) or forward == MethodType(type(module).forward, module):
        del module.forward
    vars(module).pop("_replicate_for_data_parallel", None)


def _clear_compiled_code(module: nn.Module) -> None:
    """Stop `torch.compile` from reusing code that it compiled for this module, or a similar one, without the hook.

    Its guards do not check that a module still has no hooks, but they do check for a `forward` on the instance.
    """
    if "forward" in vars(module):
        module.forward = functools.partial(_call, module.forward)
    else:
        vars(module).update(forward=module.forward, _replicate_for_data_parallel=functools.partial(_replica, module))


def _call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _replica(module: nn.Module) -> nn.Module:
    """Replicate for DataParallel, which copies instance attributes: `forward` would stay bound to the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    del replica.forward
    return replica


def _refuse_replica() -> nn.Module:
    raise ValueError("Attached NCMN does not work under DataParallel. Use DistributedDataParallel.")


def _mix_output(module: Any, inputs: Any, output: Any) -> Any:
    if type(output) is tuple and output:  # recurrent layers and attention return their features first
        return _apply_layer(module, output[0]), *output[1:]
    return _apply_layer(module, output)


def _perturb_input(module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return _apply_layer(module, _get_first_input(module, inputs)), *inputs[1:]


def _get_first_input(module: nn.Module, inputs: tuple[Any, ...]) -> Any:
    if not inputs:
        raise ValueError(f"The noise at {type(module).__name__} needs its input by position, not by keyword")
    return inputs[0]


def _apply_layer(module: Any, x: Any) -> Tensor:
    layer = module._modules.get("mixfeat")
    if layer is None:  # quantisation gives a replacement module the hooks of the original, but not its children
        if module.training:
            raise ValueError(f"{type(module).__name__} has the hook of a site but not its layer. Call detach first.")
        return x
    if not isinstance(x, Tensor):
        hint = " Pad the sequences, or choose" if isinstance(x, PackedSequence) else " Choose"
        raise ValueError(
            f"{type(layer).__name__} at {type(module).__name__} needs a tensor, but got {type(x).__name__}."
            f"{hint} another module with `where`."
        )
    if layer.training and x.ndim < _get_min_batched_rank(module):
        raise ValueError(
            f"{type(layer).__name__} needs a batch axis, but {type(module).__name__} was given one unbatched sample"
        )
    return layer(x)


def _get_min_batched_rank(module: nn.Module) -> int:
    """Return the lowest rank of a batched input, for the stock layers that also accept an unbatched sample."""
    if isinstance(module, CONVOLUTIONS):
        return len(module.kernel_size) + 2
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention | nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
        return 3
    return 2 if isinstance(module, nn.Linear | nn.RNNCellBase) else 1


class _NCMNSite:
    """The model's own code runs the clean pass. The sequence's last BatchNorm, `bn`, adds the noisy pass.

    `starts_earlier` is true for NCMN-1 and -2, whose `input` is saved by a pre-hook on the first convolution.
    """

    def __init__(self, bn: Any, starts_earlier: bool) -> None:
        self.bn, self.starts_earlier = bn, starts_earlier
        self.input: Tensor | None = None

    def keep_input(self, first: nn.Module, inputs: tuple[Any, ...]) -> None:
        if self.bn.mixfeat.training:
            self.input = _get_first_input(first, inputs).detach()

    def forward(self, clean: Tensor) -> Tensor:
        layer = self.bn.mixfeat
        if not layer.training:
            return self._run_class_forward(clean)
        x = self.input if self.starts_earlier else clean
        if x is None:
            raise ValueError(
                f"{type(layer).__name__}'s BatchNorm ran without its convolution. "
                "Activation checkpointing must keep them in one segment."
            )
        noisy_norm = layer._build_noisy_norm(x, *layer.draw(x))
        if self.starts_earlier:
            self.input = None
        return run_batch_norm(self.bn, self._run_class_forward, clean, noisy_norm)

    def _run_class_forward(self, x: Tensor) -> Tensor:
        return get_class_forward(self.bn, self.bn.mixfeat.training)(self.bn, x)


def _is_ncmn_site_method(method: object) -> bool:
    return isinstance(method, MethodType) and isinstance(method.__self__, _NCMNSite)
