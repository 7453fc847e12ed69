"""Tells a tensor that has no memory of its own when it is about to become another's `.data`.

`new.data = old` copies the address of `old` without asking its class. The one notice is that torch's
dispatcher first checks that the two are compatible, and outside inference mode it answers that before
`__torch_dispatch__` is reached. A dispatch key that ranks above autograd is heard in both modes. No tensor
of torch's carries this one, so nothing changes for any but ours.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Kind = TypeVar("Kind", bound=Tensor)

CHECK = torch.ops.aten._has_compatible_shallow_copy_type.default
_KEY = "DeferredInit"
_KEYS = torch._C.DispatchKeySet(torch._C._dispatch_key_parse(_KEY))  # type: ignore[arg-type]


def lender(kind: type[Kind], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Kind:
    """A tensor without memory, whose `lend_to(target)` is called in time."""
    # A normal tensor serves inside and outside inference mode; an inference tensor does not.
    with torch.inference_mode(False):
        made: Any = Tensor._make_wrapper_subclass(
            kind, tuple(shape), dtype=dtype, device=device, _extra_dispatch_keys=_KEYS
        )
    return made  # type: ignore[no-any-return]


def before_assignment(target: Tensor, value: Any) -> bool:
    if hasattr(value, "lend_to") and not hasattr(target, "lend_to"):
        value.lend_to(target)
    return bool(CHECK.decompose(target, value))


# A second copy of the pack finds the first one's kernel, which serves its tensors too.
if not torch._C._dispatch_has_kernel_for_dispatch_key(CHECK.name(), _KEY):
    _all_operations, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _all_operations.fallback(torch.library.fallthrough_kernel, _KEY)
    _aten.impl(CHECK, before_assignment, _KEY)
