"""The implementations of each operation, and the order in which they are asked."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ..kernels.errors import Unsupported

FAMILIES = ("kitchen", "native", "torch")
KERNEL_CHOICES = ("auto", *FAMILIES)

Builder = TypeVar("Builder", bound=Callable[[Any], Any])


@dataclass(frozen=True)
class _Entry:
    build: Callable[[Any], Any]
    formats: Collection[str] | None
    family: str
    goes_first: Callable[[Any], bool] | None

    def rank(self, request: Any) -> int:
        return -1 if self.goes_first and self.goes_first(request) else FAMILIES.index(self.family)


_ENTRIES: dict[str, list[_Entry]] = {"linear": [], "decode": [], "quantize": [], "attention": []}


def register_layout_op(
    op: str,
    formats: str | Collection[str] | None = None,
    *,
    family: str = "native",
    goes_first: Callable[[Any], bool] | None = None,
) -> Callable[[Builder], Builder]:
    """Registers a function from a request to a plan, for some formats or for all.

    `op` is "linear" (a matmul on quantized inputs), "decode", "quantize" or "attention", whose formats are
    its methods, such as "int8". The function returns None for a request that is none of its business, and
    raises `Unsupported` to have its reason recorded.
    Families are asked in the order kitchen, native, torch, and within one the latest first. `goes_first`
    says for which requests this one was measured to be the fastest of all.
    """
    if op not in _ENTRIES or family not in FAMILIES:
        raise ValueError(f"op must be one of {', '.join(_ENTRIES)}, and family one of {', '.join(FAMILIES)}.")

    def register(build: Builder) -> Builder:
        names = (formats,) if isinstance(formats, str) else formats
        _ENTRIES[op].insert(0, _Entry(build, names, family, goes_first))
        return build

    return register


def first_plan(op: str, format: str, request: Any, kernels: str, refusals: list[str]) -> Any:
    """The plan of the first implementation that accepts, or None. Adds the others' reasons to `refusals`."""
    if kernels not in KERNEL_CHOICES:
        raise ValueError(f"kernels is {kernels!r}. Choose one of: {', '.join(KERNEL_CHOICES)}.")
    entries = [
        entry
        for entry in _ENTRIES[op]
        if (entry.formats is None or format in entry.formats)
        and (kernels in ("auto", entry.family) or entry.family == "torch")
    ]
    for entry in sorted(entries, key=lambda entry: entry.rank(request)):
        try:
            plan = entry.build(request)
        except Unsupported as refusal:
            refusals.append(str(refusal))
            continue
        if plan is not None:
            return replace(plan, kernel=f"{entry.family}: {plan.kernel}")
    return None
