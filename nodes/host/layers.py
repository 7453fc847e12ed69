"""A paged module as the host and other packs see it, with parameters that they can read and replace."""

from __future__ import annotations

import functools
import inspect
import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from ... import quant
from ...runtime import LayerPatch, LazyWeight, PagedLayer, graph_ops
from ...runtime.layer_state import Role
from ...runtime.owner import Owner
from .load.witness import unwatched
from .parameters import Slot, as_parameter

log = logging.getLogger("paged_quant")

_OF_CODES = ("comfy_quant", "weight_scale", "scale_weight")


@dataclass
class Adoption:
    """What `load_state_dict` gave a module."""

    weight: Tensor
    bias: Tensor | None
    prefix: str


class _Placeholder(LazyWeight):
    """A parameter before the file is read. On `meta`, it would lead models to build more layers there."""

    writes_are_ignored = True  # some constructors initialize their weights


class Paged(nn.Module):
    """`weight`, `bias` and `state_dict()` give the decoded and patched values to whoever reads them.

    Writing to one gives the layer a private copy, with which it runs on the host's own path.
    """

    weight: Tensor
    bias: Any
    role: Role = "other"
    takes_branches = False
    adoption: Adoption | None = None
    layer: PagedLayer | None = None
    #: The weight, for as long as the pages may serve in its place.
    _view: Tensor | None = None
    _bias_view: Tensor | None = None
    #: The attributes of those two, which `swap_tensors` exchanges along with their values.
    _view_state: object = None
    _bias_state: object = None
    _slots: dict[str, Slot]
    #: For a compiled graph: what it calls the layer by, and the shape of the patched weight.
    _key: Tensor
    _shape: tuple[int, ...]
    weight_function: list[Any]
    bias_function: list[Any]
    comfy_cast_weights = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # The host's own constructors may allocate, and some models pass the device by position.
        torch_class = next(
            base for base in type(self).__mro__ if base.__module__.startswith("torch.nn.modules.")
        )
        if "device" in kwargs or len(args) < 4:
            kwargs["device"] = "meta"
        else:
            bound = inspect.signature(torch_class.__init__).bind(self, *args, **kwargs)  # type: ignore[misc]
            bound.arguments["device"] = "meta"
            args, kwargs = bound.args[1:], bound.kwargs
        with unwatched():
            torch_class.__init__(self, *args, **kwargs)  # type: ignore[misc]
            self._await_file()

    def _await_file(self) -> None:
        vars(self).update(_slots={}, weight_function=[], bias_function=[])  # nn.Module's way is slow
        self.stand_in(lambda shape, device, dtype: torch.zeros(shape, device=device, dtype=dtype))

    def _load_from_state_dict(  # type: ignore[override]
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        metadata: Any,
        _strict: bool,
        missing: list[str],
        *_: Any,
    ) -> None:
        """Keeps references, and copies nothing. A text encoder is offered each of its files in turn."""
        if self.layer is not None:
            self._replace_from(state_dict, prefix, bool(metadata.get("assign_to_params_buffers")), missing)
            return
        values = {
            name: state_dict.get(prefix + name) for name, own in self._parameters.items() if own is not None
        }
        missing += [prefix + name for name, value in values.items() if value is None]
        if values["weight"] is not None:
            self.adoption = Adoption(values["weight"], values.get("bias"), prefix)

    def _replace_from(
        self, state_dict: dict[str, Tensor], prefix: str, assign: bool, missing: list[str]
    ) -> None:
        """Another pack's `load_state_dict`, which is a write like any other."""
        self._notice_assignments()
        if prefix + "weight" in state_dict and any(prefix + suffix in state_dict for suffix in _OF_CODES):
            raise RuntimeError(
                f"{prefix}weight is paged from its file, and cannot be replaced by quantized codes. "
                "Load their file with a loader node."
            )
        for name, slot in self._slots.items():
            own, value = slot.shown, state_dict.get(prefix + name)
            if own is None or (value is not None and slot.is_unchanged_by(value)):
                continue
            if value is None:
                missing.append(prefix + name)
            elif value.shape != own.shape:
                raise RuntimeError(f"{prefix}{name} has shape {list(own.shape)}, not {list(value.shape)}.")
            elif assign:
                setattr(self, name, nn.Parameter(value, requires_grad=False))
            else:
                own.copy_(value.detach())

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Never packed codes: Control-LoRA and others would cast them by value, without their scales."""
        self._notice_assignments()
        # A view keeps the patch of its time, so whoever holds it never sees a later clone's.
        for name, slot in self._slots.items():
            if (value := slot.shown if keep_vars else slot.entry()) is not None:
                destination[prefix + name] = value

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Torch's way of assigning one."""
        super().register_parameter(name, param)
        if vars(self).get("_slots"):
            self._notice_assignments()

    def _apply(self, *args: Any, **kwargs: Any) -> Paged:
        return self

    def make_layers(self, name: str, weight: quant.PackedWeight, bias: Tensor | None) -> list[PagedLayer]:
        self.layer = PagedLayer(name, weight, bias, self.role)
        return [self.layer]

    def publish(self, model: Owner) -> None:
        """Once the layers belong to a model, and again when the device or the patch changes."""
        layer = self._layer()
        layer.model = model
        if not self._slots:
            dtype = self.weight.dtype if self.weight.dtype.itemsize > 1 else model.dtype
            views = layer.views(model.device, dtype, None)
            for name in ("weight", "bias"):
                slot = self._slots[name] = Slot(layer, name, views.get(name), _listener(self))
                if name in self._parameters:
                    self._parameters[name] = slot.shown  # type: ignore[assignment]
            vars(self).update(_view=self.weight, _key=graph_ops.key_for(self._from_graph))
        self._show()

    def _notice_assignments(self) -> None:
        """Some packs assign to `_parameters`, of which torch tells nobody."""
        for name, slot in self._slots.items():
            if not slot.is_shown(self._parameters.get(name)):
                self._show()

    def _show(self) -> None:
        layer, parameters = self._layer(), self._parameters
        for name, slot in self._slots.items():
            value = parameters.get(name)
            is_new = not slot.is_shown(value) and slot.adopt(value)
            if (shown := slot.show()) is not value:
                parameters[name] = shown  # type: ignore[assignment]
            if is_new and slot.is_patched and not slot.is_the_files:
                log.warning(
                    "PagedQuant: %s.%s was replaced while a patch is loaded on it. The patch goes on top, so "
                    "it counts twice if the new values came from the old. Unload the models first.",
                    *(layer.name, name),
                )
        paged = all(slot.is_the_files for slot in self._slots.values())
        if not paged and self._view is not None:
            log.info("PagedQuant: another pack has changed %s, which now runs unpaged.", layer.name)
            layer.model.forget_graphs()
        # Past nn.Module, which would register two more parameters.
        weight, bias = parameters["weight"], parameters.get("bias")
        vars(self).update(
            _view=weight if paged else None,
            _shape=tuple(weight.shape),  # type: ignore[union-attr]
            _bias_view=bias,
            _view_state=getattr(weight, "__dict__", None),
            _bias_state=getattr(bias, "__dict__", None),
        )

    def is_rewritten(self, name: str) -> bool:
        """Whether another pack has written to the weight or the bias, or replaced it."""
        self._notice_assignments()
        return not self._slots[name].is_the_files

    def stand_in(self, load: Callable[[torch.Size, torch.device, torch.dtype], Tensor]) -> None:
        """While the module has no weight: whoever uses it calls `load`."""
        for name, own in self._parameters.items():
            if own is not None:
                loader = functools.partial(load, own.shape)
                self._set_view(name, _Placeholder(own.shape, own.dtype, torch.device("cpu"), loader))

    def set_patch(self, patch: LayerPatch | None) -> None:
        layer = self._layer()
        layer.set_patch(patch)
        self.publish(layer.model)

    def base_weight(self) -> Tensor:
        self._notice_assignments()
        return cast(Tensor, self._slots["weight"].base)

    def base_bias(self) -> Tensor | None:
        slot = self._slots["bias"]
        return slot.base if self.is_rewritten("bias") or slot.base is None else slot.stored()

    def packed(self) -> quant.PackedWeight:
        return self._layer().weight

    def _set_view(self, name: str, view: LazyWeight) -> None:
        self._parameters[name] = as_parameter(view)  # type: ignore[assignment]

    def _from_graph(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        result: Tensor = self._run(x)
        return result

    def _run(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _is_ours(self) -> bool:
        """False once another pack has wrapped, written or replaced a parameter: the host's path runs."""
        return self._has_files_values() and not self.weight_function and not self.bias_function

    def _has_files_values(self) -> bool:
        weight, bias = self._parameters["weight"], self._parameters.get("bias")
        if (
            weight is self._view
            and bias is self._bias_view
            and weight.__dict__ is self._view_state
            and (bias is None or bias.__dict__ is self._bias_state)
        ):
            return True
        self._notice_assignments()
        if self.layer is not None and self.layer.model.capturing:
            # A graph would not see the next write. The replayer gives this as its reason for stepping aside.
            raise RuntimeError(f"another pack has changed {self.layer.name}")
        return False

    def _layer(self) -> PagedLayer:
        if self.layer is None:
            raise RuntimeError(f"{self!r} has no weight")
        return self.layer


def _listener(module: Paged) -> Callable[[], None]:
    reference = weakref.ref(module)  # a cycle would keep the file open until the collector runs

    def on_change() -> None:
        if (alive := reference()) is not None:
            alive._show()

    return on_change
