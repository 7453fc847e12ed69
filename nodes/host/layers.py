"""The operations that the host builds a model from. Those that hold weights take no memory and are paged."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import comfy.ops
import torch
from comfy.ops import manual_cast, run_every_op
from torch import Tensor, nn

from ... import quant
from ...runtime import LayerPatch, LazyWeight, PagedLayer, graph_ops
from ...runtime.fusing.recorder import thread
from ...runtime.layer_state import Role
from ...runtime.modules import outside_graphs
from ...runtime.owner import Owner
from .attention.callers import latest
from .convolutions import geometry_of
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
    #: The host's own list, which goes on to name every key of the model that the file lacks.
    missing_keys: list[str] = field(repr=False)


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
            self.adoption = Adoption(values["weight"], values.get("bias"), prefix, missing)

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


class _Convolution(Paged):
    takes_branches = True

    def forward_comfy_cast_weights(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not graph_ops.is_tracing() or args or kwargs:
            return self._run(x, *args, **kwargs)
        like = self._conv_forward(x, x.new_empty(self._shape), None)  # type: ignore[operator]
        return graph_ops.layer(x, self._key, like.shape, x.dtype)

    @outside_graphs
    def _run(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._is_ours():
            host: Any = super()
            return host.forward_comfy_cast_weights(x, *args, **kwargs)
        # Not the host's own: packs that make seamless tiles replace it on the instance.
        operation: Any = self._conv_forward
        geometry = geometry_of(self, x, *args, **kwargs) if thread.recorder else None
        return self._layer().convolve(lambda x, w, b: operation(x, w, b, *args, **kwargs), x, geometry)


class _ResidentNorm(nn.Module):
    """Skips the host's cast when there is nothing to cast. A step has hundreds of these calls."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        weight = self._parameters["weight"]
        in_place = weight is None or (weight.dtype is x.dtype and weight.device == x.device)
        if in_place and not self.weight_function and not self.bias_function:
            return self.normalize(x)  # type: ignore[operator]
        return super().forward(x, *args, **kwargs)


class ExpertBank(Paged, comfy.ops.CastWeightBiasOp):
    """Each expert is a layer of its own, so that only those in use are streamed."""

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        nn.Module.__init__(self)
        self.num_experts, self.in_features, self.out_features = num_experts, in_features, out_features
        self.weight = nn.Parameter(
            torch.empty(num_experts, out_features, in_features, device="meta", dtype=dtype)
        )
        self.bias = (
            nn.Parameter(torch.empty(num_experts, out_features, device="meta", dtype=dtype)) if bias else None
        )
        self._await_file()
        self.experts: list[PagedLayer] = []
        self._patched: tuple[Tensor, Tensor | None] | None = None

    def make_layers(self, name: str, weight: quant.PackedWeight, bias: Tensor | None) -> list[PagedLayer]:
        # The whole bank is not paged. It serves patches and code that reads `weight`.
        self.layer = PagedLayer(name, weight, bias, "other")
        self.experts = [
            PagedLayer(f"{name}[{i}]", weight.expert(i), None if bias is None else bias[i], "linear")
            for i in range(self.num_experts)
        ]
        return self.experts

    def expert_weight(self, index: int) -> Tensor:
        if not self._is_by_experts():
            return self.weight[index]
        return self.experts[index].decoded(self.weight.device, self.weight.dtype)

    @contextlib.contextmanager
    def bank_resident(self, x: Tensor) -> Iterator[ExpertBank]:
        if not self._is_by_experts():
            self._patched = self._merged(x)
        try:
            yield self
        finally:
            self._patched = None

    @outside_graphs
    def expert_linear(self, x: Tensor, index: int) -> Tensor:
        run_every_op()
        if self._is_by_experts():
            return self.experts[index].linear(x)
        weight, bias = self._patched or self._merged(x)
        return nn.functional.linear(x, weight[index], None if bias is None else bias[index])

    def _is_by_experts(self) -> bool:
        return self._layer().patch is None and self._has_files_values()

    def _merged(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        bias = None if self.bias is None else self.bias.to(x.device, x.dtype)
        return self.weight.to(x.device, x.dtype), bias


class PagedOperations(manual_cast):
    class Linear(Paged, manual_cast.Linear):
        role = "linear"
        takes_branches = True
        # Without these, newer hosts skip `forward` and pass `weight` to a kernel of their own.
        _full_precision_mm = True
        comfy_force_forward = True
        #: In a diffusion model: the module around it, which is the caller of any attention that follows.
        part = ""

        def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
            if graph_ops.is_tracing():
                return graph_ops.layer(input, self._key, (*input.shape[:-1], self._shape[0]), input.dtype)
            # No compiler is at work under a recorder, and shutting one out takes as long as the call.
            return self._multiply(input) if thread.recorder else self._run(input)

        def _multiply(self, x: Tensor) -> Any:
            run_every_op()
            latest.name = self.part or latest.name
            if self._is_ours():
                return self.layer.linear(x)  # type: ignore[union-attr]
            return manual_cast.Linear.forward_comfy_cast_weights(self, x)

        _run = outside_graphs(_multiply)

    class Embedding(Paged, manual_cast.Embedding):
        role = "table"

        def forward_comfy_cast_weights(self, input: Tensor, out_dtype: torch.dtype | None = None) -> Any:
            if graph_ops.is_tracing() and out_dtype:
                return graph_ops.layer(input, self._key, (*input.shape, self._shape[1]), out_dtype)
            return self._from_graph(input, out_dtype)

        @outside_graphs
        def _from_graph(self, x: Tensor, dtype: torch.dtype | None) -> Any:
            if self._is_ours() and self.max_norm is None:
                return self._layer().rows(x, dtype or self.weight.dtype)
            return manual_cast.Embedding.forward_comfy_cast_weights(self, x, out_dtype=dtype)

    class Conv1d(_Convolution, manual_cast.Conv1d):
        pass

    class Conv2d(_Convolution, manual_cast.Conv2d):
        pass

    class Conv3d(_Convolution, manual_cast.Conv3d):
        pass

    class LayerNorm(_ResidentNorm, manual_cast.LayerNorm):
        normalize = nn.LayerNorm.forward

    class RMSNorm(_ResidentNorm, manual_cast.RMSNorm):
        normalize = nn.RMSNorm.forward

    MoEExperts = ExpertBank
