"""The operations that the host builds a model from. Those that hold weights take no memory and are paged."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import comfy.ops
import torch
from comfy.ops import manual_cast, run_every_op
from torch import Tensor, nn

from ... import quant
from ...runtime import PagedLayer, graph_ops
from ...runtime.fusing.frames.geometry import Geometry, padding_of
from ...runtime.fusing.recorder import thread
from ...runtime.modules import outside_graphs
from .attention.callers import latest
from .layers import Paged

_KNOWN_CODE = "torch.nn.modules.conv", "comfy.ops"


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
        geometry = _geometry_of(self, x, *args, **kwargs) if thread.recorder else None
        return self._layer().convolve(lambda x, w, b: operation(x, w, b, *args, **kwargs), x, geometry)


def _geometry_of(module: Any, x: Tensor, autopad: Any = None, *others: Any, **named: Any) -> Geometry | None:
    """None for any but a plain one in two or three dimensions. Packs change them to make seamless tiles."""
    code = getattr(module._conv_forward, "__globals__", {}).get("__name__")
    outputs, channels, *taps = module._shape
    is_plain = module.groups == 1 and set(module.dilation) == {1} and not isinstance(module.padding, str)
    if code not in _KNOWN_CODE or others or named or not is_plain or len(taps) < 2 or x.ndim != len(taps) + 2:
        return None
    if autopad == "causal_zero":  # The taps that would meet earlier frames are left out.
        taps[0] = min(taps[0], x.shape[2])
    if module.padding_mode == "zeros":
        padding = tuple((each, each) for each in module.padding)
    else:
        padding = padding_of(module._reversed_padding_repeated_twice)
    has_bias = module._parameters.get("bias") is not None
    return Geometry(
        outputs, channels, tuple(taps), tuple(module.stride), padding, module.padding_mode, has_bias
    )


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
