"""What a format must say about itself, and the registry of formats."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from .errors import UnsupportedLayout, excerpt

if TYPE_CHECKING:
    from .kernels.readers import Reader
    from .packed import PackedWeight
    from .rounding import Scale

Shape = tuple[int, ...]
Tensors = Mapping[str, Tensor]
Options = Mapping[str, Any]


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


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def dtype_label(tensor: Tensor) -> str:
    """Tells a bare fp8 tensor from the scaled format of the same name."""
    name = dtype_name(tensor)
    return f"{name} (unscaled)" if name.startswith("float8") else name


def as_matrix(shape: Shape) -> tuple[int, int]:
    return shape[0], math.prod(shape[1:])


QUANT_ALGOS: dict[str, type[Layout]] = {PlainLayout.name: PlainLayout}


def register_layout_class(name: str, layout: type[Layout]) -> None:
    """Makes files that declare the format `name` readable."""
    if QUANT_ALGOS.setdefault(name, layout) is not layout:
        raise ValueError(f"The format {name} is already registered.")


def resolve_format(name: str) -> tuple[type[Layout], Options]:
    """The layout behind any spelling of a format's name, and the options that the name implies."""
    spelling = name.strip().lower().replace("-", "_").removeprefix("torch.")
    for registered, layout in QUANT_ALGOS.items():
        if spelling == registered.lower() or spelling in layout.aliases:
            return layout, layout.aliases.get(spelling, {})
    known = ", ".join(key for key in QUANT_ALGOS if key != PlainLayout.name and not key.startswith("gguf_"))
    raise UnsupportedLayout(
        f"the format '{excerpt(name)}' is unknown",
        f"Update PagedQuant, or use a file in GGUF or one of: {known}.",
    )


def get_layout_class(name: str) -> type[Layout]:
    return resolve_format(name)[0]
