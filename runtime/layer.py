"""One paged weight, and the operations on it. This is the hot path."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, cast

import torch
from torch import Tensor
from torch.nn import functional

from .. import aimdo, quant
from ..quant.fusion import Form, Prepared, Residual
from ..quant.ops import Unsupported, products
from .adapters import LayerPatch, StagedPatch, with_kroneckers
from .lazy import LazyWeight, decode_from_ram
from .out_of_memory import is_out_of_memory

if TYPE_CHECKING:
    from .model import PagedModel

Role = Literal["linear", "table", "other"]
Bound = Callable[[Any], Tensor]
Binder = Callable[["PagedLayer", dict[str, Tensor], torch.dtype, Any], Bound]

# A scale this small stays on the device: a copy of its own would take longer to queue than to run.
_LARGEST_CONSTANT = 256 << 10
# Below this many rows a matmul's time is that of reading the weight.
_MEMORY_BOUND_ROWS = 64
_MOST_BINDINGS = 16


class PagedLayer:
    """Resident or streamed, it runs the same bound kernel on the same bytes; only the address differs."""

    model: PagedModel
    #: Negative for a layer that is not among its model's paged ones, and is always read from RAM.
    index = -1

    def __init__(self, name: str, weight: quant.PackedWeight, bias: Tensor | None, role: Role) -> None:
        self.name = name
        self.weight = weight
        self.bias = bias
        self.role = role
        self.patch: LayerPatch | None = None
        self.staged: StagedPatch | None = None
        #: The small tensors and the bias on the device, while the model is staged.
        self.constants: dict[str, Tensor] = {}
        self._plans: dict[tuple[bool, torch.dtype], Any] = {}
        self._bound: dict[tuple[int, Binder, torch.dtype], Bound] = {}

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.patch and self.patch.shape) or self.weight.shape

    @property
    def merges_patch(self) -> bool:
        """Whether the weight is decoded and patched on each call, so that `multiply` cannot serve."""
        return self.patch is not None and self.patch.needs_dense

    def paged_tensors(self) -> dict[str, Tensor]:
        tensors = self.weight.tensors.items()
        return {
            name: tensor for name, tensor in tensors if name == "weight" or tensor.nbytes > _LARGEST_CONSTANT
        }

    def small_tensors(self) -> dict[str, Tensor]:
        paged = self.paged_tensors()
        small = {name: tensor for name, tensor in self.weight.tensors.items() if name not in paged}
        return small if self.bias is None else {**small, "bias": self.bias}

    def block(self) -> aimdo.Block:
        extents, file = [], self.weight.source
        for tensor in self.paged_tensors().values():
            offset = file.offset_of(tensor) if file else None
            in_file = () if offset is None else (file, offset)
            extents.append(aimdo.Extent(tensor.data_ptr(), tensor.nbytes, tensor, *in_file))
        # The few rows that a step reads of an absent table are fetched alone.
        by_rows = self.role == "table" and self.weight.layout.row_granule(self.weight) == 1
        return aimdo.Block(self.name, extents, streamable=not by_rows)

    def plan(self, dtype: torch.dtype, matmul: bool | None = None) -> Any:
        """The kernel for the layer's matmul or for decoding it; by default, the one that its role uses."""
        matmul = self.role == "linear" if matmul is None else matmul
        if (matmul, dtype) not in self._plans:
            model = self.model
            self._plans[matmul, dtype] = (
                quant.plan_linear(self.weight, dtype, model.device, model.matmul, model.kernels)
                if matmul
                else quant.plan_decode(self.weight, dtype, model.device, model.kernels)
            )
        return self._plans[matmul, dtype]

    def set_patch(self, patch: LayerPatch | None) -> None:
        if patch is self.patch:
            return
        staged, bound = self.staged, self._bound
        self.patch, self.staged, self._bound = patch, None, {}
        self.model.note_patch_change()
        try:
            if staged and patch and staged.rescale(patch):
                # A kernel bound for another dtype reads a converted copy, which is now out of date.
                self._bound = {key: run for key, run in bound.items() if key[2] == self.model.dtype}
                self.staged = staged
        except RuntimeError as error:
            if not is_out_of_memory(error):  # otherwise the next step makes room, and stages it afresh
                raise

    def unstaged_bytes(self) -> int:
        """What `stage_patch` would add to the device."""
        if self.patch is None or self.staged is not None:
            return 0
        return self.patch.device_bytes(self.model.dtype)

    def stage_patch(self) -> None:
        if self.patch is not None and self.staged is None:
            self.staged = StagedPatch(self.patch, self.weight.shape, self.model.device, self.model.dtype)

    def unstage(self, forget_plans: bool = False) -> None:
        self.staged, self.constants = None, {}
        self._bound.clear()
        if forget_plans:
            self._plans = {}

    def linear(self, x: Tensor) -> Tensor:
        patch = self.patch
        # The kernels have no backward pass, and know only the model's device.
        if (patch is not None and patch.needs_dense) or x.requires_grad or x.device != self.model.device:
            return self.apply(functional.linear, x)
        return self._use(PagedLayer._bind_linear, x.dtype, x)

    def form(self, dtype: torch.dtype) -> Form | None:
        """How `multiply` takes its input. None is as floats."""
        patch = self.patch
        if patch is not None and len(patch.loras) < len(patch.branches):
            return None
        form: Form | None = self.plan(dtype, matmul=True).form
        return form

    def multiply(
        self, x: Prepared, dtype: torch.dtype, out: Tensor | None, residual: Residual | None
    ) -> Tensor:
        """`linear` for a prepared input on the model's device. It refuses a patch that has to be merged."""
        return self._use(PagedLayer._bind_product, dtype, (x, out, residual))

    def expect_repeats(self) -> None:
        """This layer is about to work in pieces, and so will its like in the model's other blocks."""
        if not self.model.pager.in_loop(self.index):
            self.model.expect_loops()

    def apply(self, operation: Callable[[Tensor, Tensor, Tensor | None], Tensor], x: Tensor) -> Tensor:
        """`operation(x, weight, bias)` on the decoded and patched weight."""
        return operation(x, self.decoded(x.device, x.dtype), self.decoded_bias(x.device, x.dtype))

    def rows(self, index: Tensor, dtype: torch.dtype) -> Tensor:
        """An embedding's lookup."""
        if self.patch is not None or index.device != self.model.device:
            return functional.embedding(index, self.decoded(index.device, dtype))
        return self._use(PagedLayer._bind_rows, dtype, index)

    def decoded(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The patched weight as a new float tensor, decoded from the pages if they are on that device."""
        return self._decoded(self.patch, device, dtype)

    def decoded_bias(self, device: torch.device, dtype: torch.dtype) -> Tensor | None:
        return None if self.bias is None else self._decoded_bias(self.patch, device, dtype)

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

    def _decoded(self, patch: LayerPatch | None, device: torch.device, dtype: torch.dtype) -> Tensor:
        work_dtype = dtype if patch is None else torch.float32
        if self.index >= 0 and self.model.active and aimdo.resolve_device(device) == self.model.device:
            weight = self._use(PagedLayer._bind_decode, work_dtype, None)
        else:
            weight = decode_from_ram(self.weight, device, work_dtype)
        if patch is None:
            return weight
        return ((patch is self.patch and self.staged) or patch).apply(weight).to(dtype)

    def _decoded_bias(self, patch: LayerPatch | None, device: torch.device, dtype: torch.dtype) -> Tensor:
        bias = cast(Tensor, self.constants.get("bias", self.bias))
        if patch is not None and patch.bias is not None:
            bias = patch.bias(bias.to(device, torch.float32, copy=True))
        return bias.to(device, dtype)

    def _use(self, binder: Binder, dtype: torch.dtype, argument: Any) -> Tensor:
        model = self.model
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
            model.share.relieve()

    def _bind(self, address: int, binder: Binder, dtype: torch.dtype, argument: Any) -> Bound:
        tensors = {}
        if address:
            tensors = {name: tensor for name, tensor in self.constants.items() if name != "bias"}
            parts = self.model.pager.blocks[self.index].parts
            for (offset, extent), (name, like) in zip(parts, self.paged_tensors().items(), strict=True):
                view = aimdo.get_tensor_from_raw_ptr(address + offset, extent.size, self.model.device)
                tensors[name] = view.view(like.dtype).view(like.shape)
        if len(self._bound) >= _MOST_BINDINGS:
            self._bound.clear()
        if self.patch is not None and self.staged is None:  # it was set in mid-step
            self.model.stage()
        with self.model.surroundings.lasting_allocations():
            run = self._bound[address, binder, dtype] = binder(self, tensors, dtype, argument)
        return run

    def _bind_linear(self, tensors: dict[str, Tensor], dtype: torch.dtype, x: Tensor) -> Bound:
        self._note_work(x)
        run: Bound = self.plan(dtype, matmul=True).bind(tensors, *self._bias_and_low_rank(dtype))
        staged = self.staged
        return with_kroneckers(run, staged.kroneckers) if staged and staged.kroneckers else run

    def _bind_product(self, tensors: dict[str, Tensor], dtype: torch.dtype, arguments: Any) -> Bound:
        if self.merges_patch:
            raise Unsupported(f"a patch is merged into {self.name} on each call")
        x = arguments[0].values
        if self.staged and self.staged.kroneckers:
            product = products.around(self._bind_linear(tensors, dtype, x))
        else:
            self._note_work(x)
            plan = self.plan(dtype, matmul=True)
            product = products.bind_product(plan, tensors, *self._bias_and_low_rank(dtype))
        return lambda arguments: product(*arguments)

    def _note_work(self, x: Tensor) -> None:
        rows = max(math.prod(x.shape[:-1]), _MEMORY_BOUND_ROWS)
        self.model.pager.blocks[self.index].work = math.prod(self.weight.shape) * rows // _MEMORY_BOUND_ROWS

    def _bias_and_low_rank(self, dtype: torch.dtype) -> tuple[Tensor | None, quant.LowRank | None]:
        factors = self.staged and self.staged.low_rank
        low_rank = quant.LowRank(*(factor.to(dtype) for factor in factors)) if factors else None
        return self.decoded_bias(self.model.device, dtype), low_rank

    def _bind_decode(self, tensors: dict[str, Tensor], dtype: torch.dtype, _: None) -> Bound:
        if not tensors:
            return lambda _: decode_from_ram(self.weight, self.model.device, dtype)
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
            return decode_from_ram(rows, index.device, dtype).view(*index.shape, -1)

        return run
