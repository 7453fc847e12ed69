"""The operations on one paged weight. This is the hot path."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import aimdo, quant
from ..quant.fusion import Residual
from ..quant.kernels.gemv import Pending
from ..quant.ops.compose import folded
from . import in_place, matmuls
from .adapters import LayerPatch
from .branches import Operation, convolve
from .fusing.frames.geometry import Geometry
from .fusing.placeholder import settle
from .fusing.recorder import Recorder, thread
from .layer_state import Bound, LayerState
from .lazy import LazyWeight, decode_from_ram
from .shared_input import Input
from .staged_patch import Write

Binder = Callable[["PagedLayer", dict[str, Tensor], torch.dtype, Any], Bound]

_MOST_BINDINGS = 16

#: The model whose patches this thread is merging. A merge with another model reads all of that one's weights.
merging: ContextVar[object] = ContextVar("merging", default=None)


class PagedLayer(LayerState):
    """Resident or streamed, it runs the same bound kernel on the same bytes; only the address differs."""

    #: Runs of its rows, which are paged in its place.
    pieces: Sequence[PagedLayer] = ()

    def cut_into_pieces(self, size: int) -> bool:
        """For a layer with no bias, before it joins a model. False if its format cannot be cut by rows."""
        runs = enumerate(self.weight.runs_of_rows(size))
        self.pieces = [PagedLayer(f"{self.name}[{index}]", rows, None, "linear") for index, rows in runs]
        return bool(self.pieces)

    def linear(self, x: Tensor) -> Tensor:
        if recorder := thread.recorder:
            if self._may_wait_in(recorder) and (result := recorder.linear(self, x)) is not None:
                return result
            with recorder.paused(self):
                return self.linear(x)
        settle(x, self)
        if not self._needs_a_copy(x):
            if (few_rows := self.model.few_rows) is not None and matmuls.are_few(self, x):
                return few_rows.linear(self, x)
            return self._use(matmuls.bind_linear, x.dtype, x)
        if self.pieces and self.patch is None:
            return torch.cat([piece.linear(x) for piece in self.pieces], dim=-1)
        return self.apply(functional.linear, x)

    def few_rows(self, x: Tensor, later: list[Pending] | None) -> Tensor:
        """`linear` for a token. A resident layer may leave its launch in `later`."""
        # By then, the next layer would have stacked its paged LoRAs in the same place.
        return self._use(matmuls.bind_few_rows, x.dtype, (x, None if self.paged_factors else later))

    def takes_floats(self, dtype: torch.dtype) -> bool:
        """Whether `multiply` is sure to, as far as is known before it runs."""
        return self.has_branches_beside_loras or self.plan(dtype, matmul=True).form is None

    def multiply(self, x: Input, out: Tensor | None, residual: Residual | None) -> Tensor:
        """`linear` for a fused block, on the model's device. It refuses a patch that has to be merged."""
        return self._use(matmuls.bind_product, x.dtype, (x, out, residual))

    @property
    def is_in_a_loop(self) -> bool:
        """Whether the pager expects it to work in pieces."""
        return self.model.pager.in_loop(self.index)

    def apply(self, operation: Operation, x: Tensor) -> Tensor:
        """`operation(x, weight, bias)` on the decoded and patched weight."""
        return operation(x, self.decoded(x.device, x.dtype), self.decoded_bias(x.device, x.dtype))

    def convolve(self, operation: Operation, x: Tensor, geometry: Geometry | None = None) -> Tensor:
        """`apply` for a convolution. It must not keep the weight, since floats are used where they lie.

        With a `geometry`, which says all that the operation does, it may be put off.
        """
        if (recorder := thread.recorder) and geometry and self._may_wait_in(recorder):
            result = recorder.convolution(self, x, geometry)
            if result is not None:
                return result
        if self._needs_a_copy(x) or (self.patch is not None and not self.patch.is_low_rank):
            return self.apply(operation, x)
        return self._use(PagedLayer._bind_convolution, x.dtype, (operation, x))

    def with_weight(self, work: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Tensor:
        """For a convolution that was put off. `work` gets the patched weight, and must not keep it."""
        if self.patch is not None and not self.patch.is_low_rank:
            return work(self.decoded(self.model.device, dtype))
        return self._use(PagedLayer._bind_weight, dtype, work)

    def rows(self, index: Tensor, dtype: torch.dtype) -> Tensor:
        """An embedding's lookup."""
        if self.patch is not None or self.is_displaced or index.device != self.model.device:
            return functional.embedding(index, self.decoded(index.device, dtype))
        if self.index < 0:
            return self._bind_rows({}, dtype, index)(index)
        return self._use(PagedLayer._bind_rows, dtype, index)

    def decoded(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The patched weight as a new float tensor, decoded from the pages if they are on that device."""
        return self._decoded(self.patch, device, dtype)

    def file_values(self) -> Tensor:
        """The unpatched weight as a new f32 tensor on the model's device. Outside a step it moves no page."""
        model, is_paged = self.model, self.is_own_weight_paged and self.weight_in_use is self.weight
        if is_paged and merging.get() is model and model.pager.is_called(self.index):
            return self._use(PagedLayer._bind_decode, torch.float32, None)
        return self.values_of(self.file_weight_on_device())

    def values_of(self, placed: quant.PackedWeight) -> Tensor:
        """In f32, for any weight on the model's device."""
        plan = quant.plan_decode(placed, torch.float32, self.model.device, self.model.kernels)
        return plan.bind(placed.tensors)()

    def views(
        self, device: torch.device, dtype: torch.dtype, patch: LayerPatch | None
    ) -> dict[str, LazyWeight]:
        """The weight and the bias under `patch`, whichever patch the layer has by the time they are read."""
        shape = (patch and patch.shape) or self.weight.shape
        views = {"weight": LazyWeight(shape, dtype, device, lambda d, t: self._decoded(patch, d, t))}
        if self.bias is not None:
            shape = shape[:1] if self.bias.ndim == 1 else self.bias.shape
            views["bias"] = LazyWeight(
                shape, dtype, device, lambda d, t: self._decoded_bias(patch, d, t).clone()
            )
        return views

    def lazy_weight(self, device: torch.device, dtype: torch.dtype) -> LazyWeight:
        """Follows the layer's patch as it changes."""
        return LazyWeight(self.shape, dtype, device, self.decoded)

    def _may_wait_in(self, recorder: Recorder) -> bool:
        return recorder.context.owner is self.model and not self.merges_patch and self.index >= 0

    def _needs_a_copy(self, x: Tensor) -> bool:
        # The kernels have no backward pass, and know only the model's device.
        return self.merges_patch or x.requires_grad or x.device != self.model.device or self.index < 0

    def _from_ram(self, weight: quant.PackedWeight, device: torch.device, dtype: torch.dtype) -> Tensor:
        """These bytes cross the link too, so the statistics count them."""
        if weight is not self.weight:
            self.wait_for_ram()
        if self.model.stepping and aimdo.resolve_device(device) == self.model.device:
            self.model.pager.meter.count(weight.nbytes, into_page=False, locked=False)
        return decode_from_ram(weight, device, dtype)

    def _decoded(self, patch: LayerPatch | None, device: torch.device, dtype: torch.dtype) -> Tensor:
        stored = (patch and patch.weight) or self.weight
        work_dtype = dtype if patch is None else torch.float32
        is_paged = self.index >= 0 and stored is self.weight_in_use and not self.is_displaced
        own = self.model.device
        is_here = torch.device(device).type == own.type and aimdo.resolve_device(device) == own
        if is_here and patch is None and merging.get() is not None:
            return self.file_values().to(dtype)
        if is_paged and self.model.loaded and is_here:
            weight = self._use(PagedLayer._bind_decode, work_dtype, None)
        else:
            weight = self._from_ram(stored, device, work_dtype)
        if patch is None:
            return weight
        return ((patch is self.patch and self.staged) or patch).apply(weight).to(dtype)

    def _use(self, binder: Binder, dtype: torch.dtype, argument: Any) -> Tensor:
        model = self.model
        if thread.recorder:
            # What waits there has layers of its own, which must not be asked for while this one is held.
            with thread.recorder.paused(self):
                return self._use(binder, dtype, argument)
        if not model.stepping:
            with model.step(whole=False):
                return self._use(binder, dtype, argument)
        pager = model.pager
        while True:
            address = pager.acquire(self.index)
            try:
                run = self._bound.get((address, binder, dtype)) or self._bind(
                    address, binder, dtype, argument
                )
                return run(argument)
            except RuntimeError as error:
                if not model.may_retry_layer(error):
                    raise
            finally:
                pager.release()
            model.relieve()

    def _bind(self, address: int, binder: Binder, dtype: torch.dtype, argument: Any) -> Bound:
        if self.patch is not None and self.staged is None:  # it was set in mid-step
            self.model.stage()
        tensors, factors = {}, list[Tensor]()
        if address:
            size = self.model.pager.blocks[self.index].size
            paged, factors = self._views_in(aimdo.get_tensor_from_raw_ptr(address, size, self.model.device))
            tensors = self._small_on_device() | paged
        if len(self._bound) >= _MOST_BINDINGS and not self.model.capturing:  # a graph may read theirs
            self._bound.clear()
        with self.model.surroundings.lasting_allocations():
            is_patched = binder is not PagedLayer._bind_decode and not self.merges_patch
            stacking = self.staged.stacking(factors, dtype) if factors and is_patched and self.staged else []
            if tensors and self._is_rewritable():
                run = self._bind_rewritten(tensors["weight"], stacking, binder, dtype, argument)
            elif binder in (matmuls.bind_linear, matmuls.bind_product):  # they know when they read codes
                run = _after(stacking, binder(self, tensors, dtype, argument))
            else:
                run = _after(stacking, self.on_stored(binder(self, tensors, dtype, argument), tensors))
        if not self.model.capturing:  # what a capture allocates lives only in its graph
            self._bound[address, binder, dtype] = run
        return run

    def _small_on_device(self) -> dict[str, Tensor]:
        small = self.staged.small if self.staged and self.weight_in_use is not self.weight else self.constants
        return {name: tensor for name, tensor in small.items() if name != "bias"}

    def _bind_rewritten(
        self, stored: Tensor, stacking: list[Write], binder: Binder, dtype: torch.dtype, argument: Any
    ) -> Bound:
        target = in_place.retyped(stored, dtype) if self._casts_in_place(dtype) else stored
        folds = binder is not PagedLayer._bind_decode and self._folds_in_place(dtype)
        low_rank = self.staged.low_rank_in(dtype) if folds and self.staged else None
        run = binder(self, {"weight": target}, dtype, argument)
        if low_rank is None:
            return in_place.on_rewritten(_after(stacking, run), self.model, self.index, stored, target)
        fold = in_place.Fold(low_rank, stacking, self._patch_number)
        return in_place.on_rewritten(run, self.model, self.index, stored, target, fold)

    def _bind_convolution(self, tensors: dict[str, Tensor], dtype: torch.dtype, _: Any) -> Bound:
        decode = self.plan(dtype, matmul=False).bind(tensors)
        bias, low_rank = self.bias_and_low_rank(dtype)
        return lambda arguments: convolve(arguments[0], arguments[1], decode(), bias, low_rank)

    def _bind_weight(self, tensors: dict[str, Tensor], dtype: torch.dtype, _: Any) -> Bound:
        decode, (_, low_rank) = self.plan(dtype, matmul=False).bind(tensors), self.bias_and_low_rank(dtype)
        return lambda work: work(decode() if low_rank is None else folded(decode(), low_rank))

    def _bind_decode(self, tensors: dict[str, Tensor], dtype: torch.dtype, _: None) -> Bound:
        if not tensors:
            return lambda _: self._from_ram(self.weight_in_use, self.model.device, dtype)
        decode, address = self.plan(dtype, matmul=False).bind(tensors), tensors["weight"].data_ptr()

        def run(_: None) -> Tensor:
            weight: Tensor = decode()
            # A plain weight decodes to its own page or ring slot, which the caller must not keep.
            return weight.clone() if weight.data_ptr() == address else weight

        return run

    def _bind_rows(self, tensors: dict[str, Tensor], dtype: torch.dtype, _: Tensor) -> Bound:
        table = self.weight.with_tensors(tensors) if tensors else self.weight

        def run(index: Tensor) -> Tensor:
            rows = table.take_rows(index.to(table.tensors["weight"].device))
            if rows is None:
                return functional.embedding(index, self._bind_decode(tensors, dtype, None)(None))
            decode = decode_from_ram if tensors else self._from_ram
            return decode(rows, index.device, dtype).view(*index.shape, -1)

        return run


def _after(writes: list[Write], run: Bound) -> Bound:
    def written(argument: Any) -> Tensor:
        for write in writes:
            write()
        return run(argument)

    return written if writes else run
