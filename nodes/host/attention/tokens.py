"""Where the kind of token changes in a sequence. The check samples every kind, and some stay dense."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from ....quant.attention import Sparsity
from ....quant.ops import Unsupported
from ....quant.swizzle import round_up

TextPlace = Literal["first", "among captions", "last", "apart"]
# Nothing in a call tells which end of its sequence is the text, so the few that put it last are named.
_TEXT_LAST = tuple(f"comfy.ldm.{name}." for name in ("ernie", "genmo", "hidream", "joyimage", "lens"))
# Z-Image pads each of its captions to a multiple of this.
_CAPTION_STEP = 32


class Kinds(NamedTuple):
    #: The length of the text, which leads the sequence in most models that join it to the picture.
    text: int
    #: The end of each run of text, references, audio and video, for a model that packs them as H3 does.
    packed: tuple[int, ...]
    text_place: TextPlace
    #: Where the text ends at the latest, with all that a model joins to it before or after.
    text_end: int

    def borders(self, queries: int, options: Mapping[str, Any]) -> tuple[int, ...]:
        """`options` are those of the call, in which a model notes the references that end its sequence."""
        if self.packed and self.packed[-1] == queries:
            return self.packed
        references = options.get("reference_image_num_tokens") or ()
        return self.text, *(queries - tail for tail in itertools.accumulate(reversed(references)))

    def sparsity(self, queries: int, options: Mapping[str, Any]) -> Sparsity:
        """With the tokens that stay dense. Raises `Unsupported`."""
        if self.packed and self.packed[-1] == queries:
            audio, video = self.packed[-3:-1]  # where the target's two runs begin
            return Sparsity(exact_keys=video, dense_queries=range(audio, video))
        if self.text_place == "last":
            raise Unsupported("the model puts its text after the picture, where its keys cannot stay exact")
        # Some models add tokens of their own to the text, and note where the picture then begins.
        text = 0 if self.text_place == "apart" else max(self.text_end, options.get("img_slice", (0,))[0])
        return Sparsity(exact_keys=min(text, queries), dense_queries=range(min(text, queries)))


def place_of_text(modules: Mapping[str, nn.Module]) -> TextPlace:
    """From all the modules of a diffusion model, by name."""
    if type(modules[""]).__module__.startswith(_TEXT_LAST):
        return "last"
    if getattr(modules[""], "pad_tokens_multiple", None):
        return "among captions"
    parts = (module._modules.keys() for module in modules.values())
    crosses = any(own >= {"attn1", "attn2"} or own & {"cross_attn", "cross_attention"} for own in parts)
    return "apart" if crosses else "first"


def kinds_of(text: Any, conditioning: Mapping[str, Any], text_place: TextPlace) -> Kinds:
    layout = (conditioning.get("minimax_payload") or {}).get("layout")
    packed = tuple(segment[1] for segment in getattr(layout, "segments", ()))
    return Kinds(_length(text), packed, text_place, _end_of_text(text, conditioning, text_place))


def _end_of_text(text: Any, conditioning: Mapping[str, Any], place: TextPlace) -> int:
    """Other tokens may come before the prompt, and no call of attention tells how many."""
    if place == "among captions" and (references := conditioning.get("ref_latents")):
        captions = conditioning.get("ref_contexts") or ()
        # A reference without a caption gets the padding alone.
        lengths = [*map(_length, (text, *captions)), *[1] * (len(references) - len(captions))]
        return sum(round_up(length, _CAPTION_STEP) for length in lengths)
    # HunyuanVideo 1.5 puts a picture's features and the glyphs first.
    return sum(map(_length, (conditioning.get("clip_fea"), conditioning.get("txt_byt5"), text)))


def _length(tokens: Any) -> int:
    return tokens.shape[1] if isinstance(tokens, Tensor) and tokens.ndim > 1 else 0
