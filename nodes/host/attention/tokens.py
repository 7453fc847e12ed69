"""Where the kind of token changes in a model's sequence, so that the check samples every kind."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor


class Kinds(NamedTuple):
    #: The length of the text, which leads the sequence in the models that join it to the picture.
    text: int
    #: The end of each run of text, references, audio and video, for a model that packs them as H3 does.
    packed: tuple[int, ...]

    def borders(self, queries: int, options: Mapping[str, Any]) -> tuple[int, ...]:
        """`options` are those of the call, in which a model notes the references that end its sequence."""
        if self.packed and self.packed[-1] == queries:
            return self.packed
        references = options.get("reference_image_num_tokens") or ()
        return self.text, *(queries - tail for tail in itertools.accumulate(reversed(references)))


def kinds_of(text: Any, conditioning: Mapping[str, Any]) -> Kinds:
    layout = (conditioning.get("minimax_payload") or {}).get("layout")
    return Kinds(
        text.shape[1] if isinstance(text, Tensor) and text.ndim > 1 else 0,
        tuple(segment[1] for segment in getattr(layout, "segments", ())),
    )
