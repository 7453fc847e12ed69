"""One weight as a file stores it, and what its format must say about it.

Each is defined in terms of the other, so they share a file.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from .errors import LayoutError
from .swizzle import round_up

if TYPE_CHECKING:
    from .files.mapped import MappedFile
    from .kernels.nest import Reader
    from .rounding import Scale

Shape = tuple[int, ...]
Tensors = Mapping[str, Tensor]
Options = Mapping[str, Any]

MARKER = "comfy_quant"

# The twins work on this many values at a time, which bounds their f32 temporaries whatever the layer's size.
DECODE_CHUNK = 1 << 22
# A CPU is several times as fast on runs that fit its cache. A GPU would pay for the extra launches.
_CPU_CHUNK = 1 << 18
# Runs of rows end where the tiles of every matmul do, which also keeps their addresses aligned.
_RUN_ROWS = 256


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """Tensors in a layout's canonical form, keyed by ComfyUI's suffixes, and the shape that they stand for.

    Bulk tensors are views of `source` wherever the file's dialect allows. Small ones are copies.
    """

    layout: type[Layout]
    shape: Shape
    tensors: Tensors = field(repr=False)
    options: Options = field(default_factory=dict)
    source: MappedFile | None = None

    @classmethod
    def plain(cls, tensor: Tensor, source: MappedFile | None = None) -> PackedWeight:
        return cls(PlainLayout, tuple(tensor.shape), {"weight": tensor.detach().contiguous()}, {}, source)

    @property
    def format(self) -> str:
        return self.layout.name

    @property
    def label(self) -> str:
        """The format for people: "bfloat16" where `format` is "plain", "int8_convrot" when rotated."""
        return self.layout.label(self)

    @property
    def is_plain(self) -> bool:
        return self.layout is PlainLayout

    @property
    def is_float(self) -> bool:
        """Plain, in 16 bits or more."""
        return self.is_plain and self.tensors["weight"].itemsize > 1

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def stock_readable(self) -> bool:
        """Whether stock ComfyUI 0.33 would read `state_dict()` right."""
        if "pre_quant_scale" in self.tensors and not self.layout.stock_smooths:
            return False
        linear = len(self.shape) == 2 or "num_experts" in self.options
        return (linear or self.is_plain) and self.layout.stock_reads(self)

    def with_tensors(self, tensors: Tensors) -> PackedWeight:
        """The same weight with its bytes elsewhere. Nothing is checked."""
        return PackedWeight(self.layout, self.shape, tensors, self.options, self.source)

    def fit(self, shape: Sequence[int]) -> PackedWeight:
        """Adopts the model's shape: files pad, and flatten convolutions."""
        wanted = tuple(shape)
        if wanted == self.shape:
            return self
        stored = self.layout.stored_shape(self)
        if not any(self._padded(candidate) == stored for candidate in _storable_as(wanted)):
            raise LayoutError(
                f"the {self.label} weight has shape {list(stored)}, but the model needs {list(wanted)}",
                "Check that the file is for this model, and that it was converted whole.",
            )
        smoothing = self.tensors.get("pre_quant_scale")
        if smoothing is not None and len(smoothing) != wanted[-1]:
            raise LayoutError(f"pre_quant_scale has {len(smoothing)} values for {wanted[-1]} inputs")
        return replace(self, shape=wanted)

    def reshape(self, shape: Sequence[int]) -> PackedWeight:
        """The same values in the same order. Raises `LayoutError` where the scales do not allow it."""
        if "pre_quant_scale" in self.tensors:
            return self.fit(shape)
        return self.layout.reshape(self, tuple(shape))

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """The reference value, on the tensors' device: products in f32, then one rounding."""
        packed = self.tensors["weight"]
        if self.is_plain:
            return packed.to(dtype).reshape(self.shape)
        result = torch.empty(self.shape, dtype=dtype, device=packed.device)
        if len(self.shape) == 3 == packed.ndim and self.layout.row_granule(self) != 1:
            for index in range(self.shape[0]):
                result[index] = self.expert(index).dequantize(dtype)
            return result
        rows, columns = as_matrix(self.shape)
        granule = self.layout.row_granule(self)
        step = rows if granule is None else rows_per_chunk(columns, granule, packed.device)
        for start in range(0, rows, max(step, 1)):
            stop = min(start + step, rows)
            result[start:stop] = (self if step >= rows else self._row_range(start, stop, step))._decode()
        return result

    def take_rows(self, index: Tensor) -> PackedWeight | None:
        """The rows `index.flatten()` of an embedding; None if the layout cannot be cut by rows."""
        if self.layout.row_granule(self) != 1:
            return None
        rows = index.flatten()

        def gather(tensor: Tensor, dim: int, _: int) -> Tensor:
            # Not every backend can index fp8, but all can index its bytes.
            movable = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
            return movable.index_select(dim, rows).view(tensor.dtype)

        return self._cut((len(rows), *self.shape[1:]), gather)

    def runs_of_rows(self, size: int) -> list[PackedWeight]:
        """A matrix as views of about `size` bytes each. None at all if the layout cannot be cut by rows."""
        granule, rows = self.layout.row_granule(self), self.shape[0]
        if granule is None:
            return []
        multiple = math.lcm(granule, _RUN_ROWS)
        step = max(size * rows // self.nbytes // multiple, 1) * multiple
        return [self._row_range(start, min(start + step, rows), step) for start in range(0, rows, step)]

    def expert(self, index: int) -> PackedWeight:
        """One matrix of a bank, as views."""
        if not len(self.shape) == 3 == self.tensors["weight"].ndim:
            raise ValueError(f"A {self.label} weight of shape {list(self.shape)} is not a bank of experts.")

        is_one_scale = self.shape[1] != 1 and self.layout.row_axis(self, "weight_scale") == (0, 1)

        def select(tensor: Tensor, dim: int, _: int) -> Tensor:
            own = tensor.select(dim, index)
            return own.reshape(()) if own.shape == (1, 1) and is_one_scale else own

        options = {key: value for key, value in self.options.items() if key != "num_experts"}
        return replace(self._cut(self.shape[1:], select), options=options)

    def state_dict(self, prefix: str) -> dict[str, Tensor]:
        """The layer's entries in a ComfyUI file, marker included. `prefix` ends with a dot."""
        entries = {prefix + suffix: tensor for suffix, tensor in self.tensors.items()}
        if self.is_plain:
            return entries
        marker = {"format": self.format, **self.options, **self.layout.written_options}
        if self.shape != self.layout.stored_shape(self):
            marker["orig_shape"] = self.shape
        entries[prefix + MARKER] = torch.frombuffer(bytearray(json.dumps(marker), "utf-8"), dtype=torch.uint8)
        return entries

    def _padded(self, shape: Shape) -> Shape:
        return (*shape[:-2], *(round_up(size, self.layout.padding) for size in shape[-2:]))

    def _decode(self) -> Tensor:
        values = self.layout.decode(self)
        if self.layout.padding > 1:
            rows, columns = as_matrix(self.shape)
            values = values[:rows, :columns]
        values = values.reshape(self.shape)
        smoothing = self.tensors.get("pre_quant_scale")
        return values if smoothing is None else values * smoothing

    def _row_range(self, start: int, stop: int, step: int) -> PackedWeight:
        def narrow(tensor: Tensor, dim: int, rows_each: int) -> Tensor:
            # The last range keeps the padding rows that follow `stop`.
            first = start // rows_each
            return tensor.narrow(dim, first, min(step // rows_each, tensor.shape[dim] - first))

        return self._cut((stop - start, *self.shape[1:]), narrow)

    def _cut(self, shape: Shape, cut: Callable[[Tensor, int, int], Tensor]) -> PackedWeight:
        """Applies `cut` to each tensor, with the `row_axis` that follows `self.shape[0]`."""
        tensors, is_bank = dict(self.tensors), self.tensors["weight"].ndim == 3
        for suffix, tensor in self.tensors.items():
            if tensor.ndim and suffix not in ("pre_quant_scale", *self.layout.shared):
                tensors[suffix] = cut(tensor, *((0, 1) if is_bank else self.layout.row_axis(self, suffix)))
        return PackedWeight(self.layout, shape, tensors, self.options, self.source)


class Layout:
    """One storage format. It holds no state: a `PackedWeight` pairs it with tensors.

    A weight of shape (N, ...) is stored as a matrix of N rows. A bank of experts (E, N, K) is stored
    as E such matrices, with a leading dimension on each tensor that differs between experts.
    """

    name: ClassVar[str]
    #: Other names that files use, each with the options that it implies.
    aliases: ClassVar[Mapping[str, Options]] = {}
    #: The tensors that a layer must have, and those that it may have, by key suffix.
    required: ClassVar[tuple[str, ...]] = ("weight", "weight_scale")
    optional: ClassVar[tuple[str, ...]] = ()
    #: Added to each marker that is written.
    written_options: ClassVar[Options] = {}
    #: Rows and columns are padded to a multiple of this.
    padding: ClassVar[int] = 1
    #: Set this if the tensors can be cut at multiples of so many rows. The twins then work in small pieces.
    granule: ClassVar[int | None] = None
    #: Besides scalars and pre_quant_scale, these tensors serve every row and every expert alike.
    shared: ClassVar[tuple[str, ...]] = ("weight_codebook",)
    #: The type of a code, where it is one of torch's. Codes that a tool has widened are cast back to it.
    code_dtype: ClassVar[torch.dtype | None] = None
    #: The width of a code.
    bits: ClassVar[int] = 8
    #: What tensor cores multiply the codes as, with no second rounding: "int8", "fp8", "nvfp4" or "mxfp8".
    operands: ClassVar[str | None] = None
    #: Whether the experts of a bank are padded or scaled so that a kernel must take them one at a time.
    read_by_expert: ClassVar[bool] = False
    #: Whether stock ComfyUI reads an embedding in this format, and a pre_quant_scale beside it.
    stock_looks_up: ClassVar[bool] = False
    stock_smooths: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if vars(cls).keys() & {"decode", "integers"} and "reader" not in vars(cls):
            # The kernels of the format that it derives from would give that format's values.
            cls.reader = vars(Layout)["reader"]  # type: ignore[method-assign]

    @classmethod
    def read(cls, tensors: Tensors, options: Options) -> PackedWeight:
        """Checks a layer as a file holds it and puts it in canonical form. Raises `LayoutError`."""
        raise NotImplementedError

    @classmethod
    def decode(cls, weight: PackedWeight) -> Tensor:
        """The unrotated f32 values of one matrix, padding included. Never syncs or copies from the host."""
        raise NotImplementedError

    @classmethod
    def quantize(cls, matrix: Tensor, options: Options, scale: Scale, seed: int | None) -> PackedWeight:
        """Packs rows of a float matrix on their own device. Formats that are only read leave this out."""
        raise NotImplementedError

    @classmethod
    def shared_scale(cls, matrix: Tensor, scale: Scale) -> Scale:
        """What `quantize` gets as `scale` for each run of rows, since it never sees a large matrix whole."""
        return scale

    @classmethod
    def stored_shape(cls, weight: PackedWeight) -> Shape:
        """The shape of the values that the tensors hold, padding included."""
        return tuple(weight.tensors["weight"].shape)

    @classmethod
    def row_granule(cls, weight: PackedWeight) -> int | None:
        """`granule`, for a layout where it depends on the weight."""
        return cls.granule

    @classmethod
    def row_axis(cls, weight: PackedWeight, suffix: str) -> tuple[int, int]:
        """The dimension of a matrix's tensor that follows its rows, and the rows that one entry serves."""
        return 0, 1

    @classmethod
    def reshape(cls, weight: PackedWeight, shape: Shape) -> PackedWeight:
        """The same values, in the same order, in another shape. Raises `LayoutError` if it cannot be."""
        return weight.fit(shape)

    @classmethod
    def reader(cls, weight: PackedWeight) -> Reader | None:
        """How kernels read the codes of one matrix. Without this, the format runs on `decode`."""
        return None

    @classmethod
    def matmul_obstacle(cls, weight: PackedWeight) -> str | None:
        """Why this weight must be decoded for a matmul, though its format has `operands`."""
        return None

    @classmethod
    def label(cls, weight: PackedWeight) -> str:
        """The format as people call it."""
        return cls.name

    @classmethod
    def stock_reads(cls, weight: PackedWeight) -> bool:
        """Whether ComfyUI 0.33's own Linear gives these tensors their right values."""
        return False


class PlainLayout(Layout):
    """Floats with no scale, fp8 included."""

    name = "plain"
    granule = 1
    required = ("weight",)
    stock_looks_up = True

    @classmethod
    def reshape(cls, weight: PackedWeight, shape: Shape) -> PackedWeight:
        return replace(weight, shape=shape, tensors={"weight": weight.tensors["weight"].reshape(shape)})

    @classmethod
    def decode(cls, weight: PackedWeight) -> Tensor:
        return weight.tensors["weight"].float()

    @classmethod
    def label(cls, weight: PackedWeight) -> str:
        return dtype_label(weight.tensors["weight"])

    @classmethod
    def stock_reads(cls, weight: PackedWeight) -> bool:
        return True


#: A tensor of a file: a weight with its scales, or anything else as it is stored.
Entry = Tensor | PackedWeight


def as_floats(entry: Entry) -> Tensor:
    return entry.dequantize(torch.float32) if isinstance(entry, PackedWeight) else entry.float()


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def dtype_label(tensor: Tensor) -> str:
    """Tells a bare fp8 tensor from the scaled format of the same name."""
    name = dtype_name(tensor)
    return f"{name} (unscaled)" if name.startswith("float8") else name


def as_matrix(shape: Shape) -> tuple[int, int]:
    return shape[0], math.prod(shape[1:])


def rows_per_chunk(columns: int, granule: int, device: torch.device) -> int:
    values = min(DECODE_CHUNK, _CPU_CHUNK) if device.type == "cpu" else DECODE_CHUNK
    return round_up(max(values // max(columns, 1), 1), granule)


def _storable_as(shape: Shape) -> tuple[Shape, ...]:
    return (shape, as_matrix(shape)) if len(shape) > 2 else (shape,)
