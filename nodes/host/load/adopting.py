"""Makes paged layers of the host's own, for models that it builds without asking for our operations.

VAEs name the host's layers in their modules, and subclass them. So each instance gets another class as it
joins its parent: the model's own `forward` still runs, and reaches ours where it would reach the host's.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_patcher
import comfy.ops
import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from ....runtime import LazyWeight
from ..layers import Paged
from ..operations import PagedOperations
from . import copies
from .witness import unwatched

_LAYERS = ("Linear", "Conv1d", "Conv2d", "Conv3d")


@contextlib.contextmanager
def adopting() -> Iterator[None]:
    """A layer's own memory is given back at once, before anything has touched it."""
    thread = threading.get_ident()

    def on_submodule(_parent: nn.Module, _name: str, module: nn.Module | None) -> None:
        if threading.get_ident() == thread and module is not None:
            with unwatched():
                _adopt(module)

    with hooks.register_module_module_registration_hook(on_submodule):
        yield


def plain_patcher(patcher: Any) -> Any:
    """In the place of one for the host's own pager, which has laid the file's tensors into the model."""
    if not patcher.is_dynamic():
        return patcher
    for module in patcher.model.modules():
        if not isinstance(module, Paged):
            _take_copies(module)
    return comfy.model_patcher.ModelPatcher(patcher.model, patcher.load_device, patcher.offload_device)


def _take_copies(module: nn.Module) -> None:
    """The file's mapping is read-only, and its types are not those that the host has noted for the model."""
    for name, value in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        own = value.detach().to(getattr(module, f"{name}_comfy_model_dtype", value.dtype), copy=True)
        setattr(module, name, nn.Parameter(own, requires_grad=False) if name in module._parameters else own)


class _Adopted(Paged):
    former_class: type

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Paged:
        """The host and packs cast such a model whole. The layer shows the new type, and moves nothing."""
        dtype = fn(torch.empty(0, dtype=self.weight.dtype)).dtype
        if dtype == self.weight.dtype:
            return self
        if self.layer is None:
            for name, own in self._parameters.items():
                if isinstance(own, LazyWeight):
                    self._set_view(name, type(own)(own.shape, dtype, own.device, own.load))
        elif self._is_ours():
            _await_file(self, self.weight.shape, self.bias is not None, dtype)
            self.publish(self.layer.model)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return copies.of_layer(self, self.former_class, memo)


def _adopt(module: Any) -> None:
    name = next((name for name in _LAYERS if isinstance(module, _host(name))), None)
    if name is None or isinstance(module, Paged) or module._modules or module._buffers:
        return
    if getattr(module, "weight", None) is None:  # Beside its own pager, the host makes a Linear empty.
        shape, has_bias = (module.out_features, module.in_features), module.comfy_need_lazy_init_bias
        dtype = module.weight_comfy_model_dtype or torch.get_default_dtype()
    elif module._parameters.keys() == {"weight", "bias"}:
        shape, has_bias, dtype = module.weight.shape, module.bias is not None, module.weight.dtype
    else:  # Its weight is computed from others, as under weight normalization.
        return
    module.__class__ = _paged_class(module.__class__, name)
    _await_file(module, shape, has_bias, dtype)


def _await_file(module: Any, shape: tuple[int, ...], has_bias: bool, dtype: torch.dtype) -> None:
    for name, size in (("weight", shape), ("bias", shape[:1] if has_bias else None)):
        vars(module).pop(name, None)
        module._parameters[name] = None if size is None else torch.empty(size, dtype=dtype, device="meta")
    module._await_file()


def _host(name: str) -> Any:
    return getattr(comfy.ops.disable_weight_init, name)


@functools.cache
def _paged_class(own: type, name: str) -> type:
    """It keeps the name, by which some packs find a model's layers."""
    ours = getattr(PagedOperations, name)
    bases = (_Adopted, ours) if issubclass(ours, own) else (own, _Adopted, ours)
    return type(own.__name__, bases, {"__module__": own.__module__, "former_class": own})
