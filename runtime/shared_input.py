"""The input of one or more opened layers. A layer may know its form only once its bytes are there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from ..quant.balance import Balance
from ..quant.fusion import Form, Prepared, Prologue
from ..quant.ops import passes
from ..quant.ops.rewrite import checked_tokens


class Input:
    __slots__ = ("_prepared", "_source", "_with_floats", "dtype", "readers", "rows")

    def __init__(self, source: Prologue, with_floats: bool = False, readers: Sequence[object] = ()) -> None:
        """`with_floats` is for a later layer that takes floats: they come from the first codes' pass."""
        self._source = source
        self._with_floats, self.readers = with_floats, readers
        self._prepared: dict[Form | None, Prepared] = {}
        self.dtype, self.rows = source.dtype, source.x.shape[:2].numel()

    def prepared(self, form: Form | None) -> Prepared:
        if (known := self._prepared.get(form)) is not None:
            return known
        is_joint = self._with_floats and not self._prepared
        self._prepared |= passes.prepare_for(self._source, (form, None) if is_joint else (form,))
        return self._prepared[form]

    def sample(self) -> Tensor:
        """Some tokens of each item, as floats [rows, columns]."""
        some = self._source.of_tokens(checked_tokens(self.rows))
        return passes.prepare(some, None).values.flatten(0, 1)

    def balances(self) -> Iterator[Balance]:
        origins = (form.factors.origin for form in self._prepared if form and form.factors)
        return (origin for origin in origins if isinstance(origin, Balance))
