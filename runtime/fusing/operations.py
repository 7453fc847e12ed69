"""The operations that may be put off, and what some of them mean. Any other runs at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...quant.formula import ONE, Term, layer_norm, rms_norm

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
DTYPES = frozenset((*FLOATS, torch.float64, torch.int32, torch.int64, torch.bool))


def _times(term: Any, factor: Any) -> Any:
    return term if factor == 1 else ("mul", term, factor)


def _power(x: Any, exponent: Any) -> Term:
    return {2: ("mul", x, x), 3: ("mul", ("mul", x, x), x), 0.5: ("sqrt", x), -0.5: ("rsqrt", x)}[exponent]


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else ("max", x, min)
    return x if max is None else ("min", x, max)


def _finite(x: Any, nan: Any = 0, posinf: Any = None, neginf: Any = None) -> Term:
    largest = torch.finfo(x.dtype).max
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    # From halfway to the next power of two, a value rounds to infinity.
    return "finite", x, nan or 0, high, low, 65520 if x.dtype is torch.float16 else math.inf


def _normed(norm: Callable[[Any, Any], Term], x: Any, shape: Any, weight: Any, bias: Any, eps: Any) -> Term:
    (_,) = shape
    term = norm(x, torch.finfo(torch.float32).eps if eps is None else eps)
    term = term if weight is None else ("mul", term, weight)
    return term if bias is None else ("add", term, bias)


def _modulated(normed: Term, scale: Any, shift: Any) -> Term:
    return "add", ("mul", normed, ("add", ONE, scale)), shift


def _unary(name: str) -> Callable[..., Term]:
    return lambda x: (name, x)


#: For elementwise operations and norms: from the arguments to a term whose leaves are those arguments. Where
#: one raises for its arguments, torch's own kernel runs.
FORMULAS: dict[str, Callable[..., Any]] = {
    "add": lambda x, other, *, alpha=1: ("add", x, _times(other, alpha)),
    "sub": lambda x, other, *, alpha=1: ("sub", x, _times(other, alpha)),
    "mul": lambda x, other: ("mul", x, other),
    "div": lambda x, other: ("div", x, other),
    "__rsub__": lambda x, other: ("sub", other, x),
    "__rdiv__": lambda x, other: ("div", other, x),
    "addcmul": lambda x, first, second, *, value=1: ("add", x, _times(("mul", first, second), value)),
    "lerp": lambda x, end, weight: ("add", x, ("mul", ("sub", end, x), weight)),
    "pow": _power,
    "__pow__": _power,
    "square": lambda x: ("mul", x, x),
    "reciprocal": lambda x: ("div", ONE, x),
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": lambda x, min: ("max", x, min),
    "clamp_max": lambda x, max: ("min", x, max),
    "maximum": lambda x, other: ("max", x, other),
    "minimum": lambda x, other: ("min", x, other),
    "relu": lambda x: ("max", x, 0),
    "nan_to_num": _finite,
    "gelu": lambda x, approximate="none": ({"none": "gelu", "tanh": "gelu_tanh"}[approximate], x),
    "rms_norm": lambda x, shape, weight=None, eps=None: _normed(rms_norm, x, shape, weight, None, eps),
    "layer_norm": lambda x, shape, weight=None, bias=None, eps=1e-5: _normed(
        layer_norm, x, shape, weight, bias, eps
    ),
    "comfy_kitchen::adaln": lambda x, scale, shift, eps=1e-6: _modulated(layer_norm(x, eps), scale, shift),
    "comfy_kitchen::rms_adaln": lambda x, scale, shift, eps=1e-6: _modulated(rms_norm(x, eps), scale, shift),
    **{name: _unary(name) for name in "neg abs exp sqrt rsqrt sin cos tanh sigmoid silu".split()},  # noqa: SIM905
}


class Turn(NamedTuple):
    """One of q and k in one of comfy-kitchen's ropes. Without a weight there is no norm."""

    x: Any
    table: Any
    weight: Any = None
    eps: Any = None


def _normed_pair(
    q: Any, k: Any, table: Any, q_scale: Any, k_scale: Any = None, epsilon: Any = 1e-6, rot_dim: int = 0
) -> list[Turn]:
    return [Turn(q, table, q_scale, epsilon), Turn(k, table, k_scale or q_scale, epsilon)]


_TURNS: dict[str, Callable[..., list[Turn]]] = {
    "apply_rope{}": lambda q, k, table: [Turn(q, table), Turn(k, table)],
    "apply_rope{}1": lambda x, table: [Turn(x, table)],
    "rms_rope{}": _normed_pair,
    "rms_rope{}1": lambda x, table, scale, epsilon=1e-6: [Turn(x, table, scale, epsilon)],
}
TURNS = {
    f"comfy_kitchen::{name.format(pairing)}": turns
    for name, turns in _TURNS.items()
    for pairing in ("", "_split_half")
}

#: Each gives a view of its first argument, or its values in a new tensor, perhaps of another type.
COPIES = frozenset(
    """view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose swapaxes t T mT
    movedim moveaxis expand expand_as broadcast_to narrow select chunk split split_with_sizes unbind detach
    contiguous clone to type type_as float double half bfloat16 dropout""".split()  # noqa: SIM905
)
JOINS = frozenset(("cat", "concat", "concatenate"))
#: These depend on their arguments alone, and change none. Products and softmax are not among them: code that
#: writes attention out goes in chunks to save memory, and catches a lack of it.
_OTHERS = """__getitem__ __setitem__ copy repeat repeat_interleave tensor_split stack flip roll pad where
    masked_fill mean sum var std amax amin norm normalize log softplus mish leaky_relu erf linear index_select
    gather lt le gt ge __invert__ group_norm interpolate zeros""".split()  # noqa: SIM905
#: The answers of these are the same for a placeholder.
_QUERIES = """shape dtype device ndim layout requires_grad is_cuda is_cpu is_meta is_nested is_sparse itemsize
    nbytes size dim numel nelement element_size stride get_device is_contiguous is_floating_point is_complex
    __len__"""
#: These make a tensor from numbers. `empty` is not among them: a kernel that torch cannot see often follows.
FACTORIES = frozenset((torch.zeros, torch.ones, torch.full, torch.arange, torch.linspace, torch.eye))
#: These too, and take only the shape or the type from their first argument.
LIKES = frozenset(
    (torch.zeros_like, torch.ones_like, torch.full_like, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full)
)


def _functions(name: str) -> list[Any]:
    """As a torch function mode is given them: for an attribute, its descriptor's getter."""
    found = (getattr(owner, name) for owner in (Tensor, torch, functional) if hasattr(owner, name))
    return [each if callable(each) else each.__get__ for each in found if not isinstance(each, torch.dtype)]


_NAMES = {
    function: name + suffix
    for name in (*FORMULAS, *COPIES, *JOINS, *_OTHERS)
    for suffix in ("", "_")
    # The others in place change a shape.
    if not suffix or name in FORMULAS or name in ("copy", "masked_fill")
    for function in _functions(name + suffix)
}
QUERIES = frozenset(function for name in _QUERIES.split() for function in _functions(name))
EQUALITIES = Tensor.__eq__, Tensor.__ne__
SCALINGS = frozenset(each for name in "add sub mul div add_ mul_ div_".split() for each in _functions(name))  # noqa: SIM905
#: Experts are chosen with these. The shapes that follow depend on values, so no plan would last.
ROUTING = frozenset(each for name in ("topk", "nonzero", "bincount", "unique") for each in _functions(name))


def name_of(function: Any) -> str | None:
    """None for one that may not be put off. One that works in place ends in a single underscore."""
    name: str | None = getattr(function, "_qualified_op_name", None)
    if name is None:
        return _NAMES.get(function)
    return name if name in FORMULAS or name.removesuffix("_") in TURNS else None


def is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def out_of_place(name: str) -> Callable[..., Any]:
    library, _, own = name.removesuffix("_").rpartition("::")
    owner = getattr(torch.ops, library) if library else Tensor if hasattr(Tensor, own) else functional
    function: Callable[..., Any] = getattr(owner, own)
    return function
