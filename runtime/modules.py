"""Paging for any `torch.nn.Module`, with no ComfyUI."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .. import aimdo, quant
from ..quant.files.mapped import FileView
from .layer import PagedLayer
from .layer_state import Role
from .lazy import decode_from_ram
from .limits import Limits
from .model import PagedModel
from .quantizing import mark_roundable_floats, quantize_layers
from .writes import Window

Function = TypeVar("Function", bound=Callable[..., Any])
_READ_ONLY = (
    "A paged layer's weight and bias cannot be changed in place or replaced. "
    "Change them before `page_module`, or give the layer a patch."
)


def outside_graphs(function: Function) -> Function:
    """Keeps torch.compile out of `function`, so that no page's address becomes part of a compiled graph."""
    # Unlike torch.compiler.disable, this does not import the compiler before the first call.
    return cast(Function, torch._disable_dynamo(function))


class PagedModule(nn.Module):
    """`.weight` decodes when read, `state_dict()` is packed, and `.to()` leaves both alone. Writes raise."""

    def __init__(self, layer: PagedLayer, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.layer = layer
        self.weight = layer.lazy_weight(device, dtype)
        self.weight.refusal, self.weight.gives_copies = _READ_ONLY, True
        self.bias = None if layer.bias is None else Window(layer.bias, refusal=_READ_ONLY)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias") and vars(self).get(name, value) is not value:
            raise RuntimeError(_READ_ONLY)
        super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for key, value in self.layer.weight.state_dict(prefix).items():
            destination[key] = Window(value, refusal=_READ_ONLY)
        if self.bias is not None:
            destination[prefix + "bias"] = self.bias.detach()

    def extra_repr(self) -> str:
        return f"{self.layer.weight.label} {list(self.layer.shape)}"


class PagedLinear(PagedModule):
    def __init__(self, layer: PagedLayer, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(layer, dtype, device)
        self.out_features, self.in_features = layer.weight.shape

    @outside_graphs
    def forward(self, x: Tensor) -> Tensor:
        return self.layer.linear(x)


class PagedEmbedding(PagedModule):
    def __init__(self, layer: PagedLayer, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(layer, dtype, device)
        self.num_embeddings, self.embedding_dim = layer.weight.shape

    @outside_graphs
    def forward(self, index: Tensor) -> Tensor:
        return self.layer.rows(index, self.weight.dtype)


class PagedConv2d(PagedModule):
    def __init__(self, layer: PagedLayer, like: nn.Conv2d, device: torch.device) -> None:
        super().__init__(layer, like.weight.dtype, device)
        geometry = {name: getattr(like, name) for name in ("stride", "padding", "dilation", "groups")}
        self._operation = functools.partial(nn.functional.conv2d, **geometry)

    @outside_graphs
    def forward(self, x: Tensor) -> Tensor:
        return self.layer.convolve(self._operation, x)


def _paged(layer: PagedLayer, like: nn.Module, device: torch.device) -> PagedModule:
    if isinstance(like, nn.Conv2d):
        return PagedConv2d(layer, like, device)
    cls = PagedLinear if layer.role == "linear" else PagedEmbedding
    return cls(layer, cast(Tensor, like.weight).dtype, device)


def _role(module: nn.Module, convolutions: bool = False) -> Role | None:
    """Only the exact types: a subclass may compute something else."""
    if type(module) is nn.Linear:
        return "linear"
    if convolutions and type(module) is nn.Conv2d and module.padding_mode == "zeros":
        return "other"
    return "table" if type(module) is nn.Embedding and module.max_norm is None else None


def page_module(
    module: nn.Module,
    device: torch.device | str | int,
    *,
    weights: Mapping[str, Tensor | quant.PackedWeight] | None = None,
    quantize: str = "none",
    watermark_bytes: int | None = None,
    name: str | None = None,
    convolutions: bool = False,
    **options: Any,
) -> PagedModel:
    """Replaces the Linear and Embedding layers in `module` with paged ones, and moves the rest to `device`.

    `weights`, such as a checkpoint's `entries`, takes the place of the module's own tensors, which may then
    be on `meta`. Each call of `module` is one step. With `convolutions`, Conv2d layers that pad with zeros
    are paged too. `options` are those of `PagedModel`.
    """
    device, weights = aimdo.resolve_device(device), dict(weights or {})
    layers: dict[nn.Module, PagedLayer] = {}
    places = [
        (path, child)
        for path, child in module.named_modules(remove_duplicate=False)
        if path and _role(child, convolutions)
    ]
    if not places:
        raise ValueError(
            f"{type(module).__name__} contains no Linear or Embedding layer. Wrap a lone one in Sequential."
        )
    for path, child in places:
        weight, bias = (weights.pop(f"{path}.{key}", getattr(child, key, None)) for key in ("weight", "bias"))
        if child not in layers:
            layers[child] = _layer(path, child, weight, bias)
    quantize_layers(list(layers.values()), quantize, device, options.get("kernels", "auto"))
    mark_roundable_floats(list(layers.values()))

    dtype = cast(Tensor, places[0][1].weight).dtype
    model = PagedModel(name or type(module).__name__, list(layers.values()), device, dtype, **options)
    model.set_limits(Limits(watermark_bytes))
    weakref.finalize(module, model.close).atexit = False
    paged = {child: _paged(layer, child, device) for child, layer in layers.items()}
    for path, child in places:
        parent, _, attribute = path.rpartition(".")
        setattr(module.get_submodule(parent), attribute, paged[child])
    _load_the_rest(module, weights)
    module.to(device)

    def step(_: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return model.run(lambda: forward(*args, **kwargs), input_shape(args, kwargs))

    wrap_method(module, "forward", step)
    return model


def _layer(path: str, child: nn.Module, weight: Any, bias: Any) -> PagedLayer:
    file = weight.file if isinstance(weight, FileView) else None
    packed = weight if isinstance(weight, quant.PackedWeight) else quant.PackedWeight.plain(weight, file)
    if any(tensor is not None and tensor.is_meta for tensor in (*packed.tensors.values(), bias)):
        raise ValueError(f"Layer {path} has no values: it is on the meta device, and `weights` lacks it.")
    packed = packed.with_tensors({key: tensor.cpu() for key, tensor in packed.tensors.items()})
    try:
        packed = packed.fit(cast(Tensor, child.weight).shape)
    except ValueError as error:
        raise ValueError(f"Layer {path}: {error}.") from error
    return PagedLayer(
        path, packed, None if bias is None else bias.detach().to("cpu", copy=True), _role(child) or "other"
    )


def _load_the_rest(module: nn.Module, weights: Mapping[str, Tensor | quant.PackedWeight]) -> None:
    rest = {}
    for key, own in module.state_dict().items():
        value = weights.get(key)
        if isinstance(value, quant.PackedWeight):
            rest[key] = decode_from_ram(value.fit(own.shape), torch.device("cpu"), own.dtype)
        elif value is not None:
            rest[key] = value.to(own.dtype, copy=True)
    module.load_state_dict(rest, strict=False, assign=True)


def input_shape(*values: Any) -> tuple[torch.Size, ...]:
    """What tells one size of step from another."""
    return tuple(leaf.shape for leaf in tree_leaves(values) if isinstance(leaf, Tensor))


def is_our_wrapper(value: object) -> bool:
    """Whether `wrap_method` made it. A mark would not do, since `functools.wraps` copies attributes."""
    return getattr(value, "__globals__", None) is globals()


def wrap_method(module: nn.Module, name: str, wrapper: Callable[..., Any]) -> None:
    """Sends one instance's calls of a method to `wrapper(module, method, ...)`."""
    function, own = getattr(type(module), name), vars(module).get(name)
    if own is not None and not is_our_wrapper(own):
        # Somebody else has given the instance a method of its own, as accelerate's hooks do.
        function = functools.wraps(function)(lambda _, /, *args, **kwargs: own(*args, **kwargs))
    owner = weakref.ref(module)  # a cycle would keep the pages until the collector runs

    @functools.wraps(function.__get__(weakref.proxy(module)))
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(owner(), function.__get__(owner()), *args, **kwargs)

    setattr(module, name, wrapped)
