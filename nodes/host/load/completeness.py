"""Compares a model that the host has built with its files: what is missing, and what went unused.

Stock leaves a missing tensor as leftover memory, and paints a picture with it. Here it is refused at load
where the model is sure to read it. Any other gets one of `stand_ins`.
"""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from .... import quant
from ....quant.errors import excerpt
from ..kinds import DIFFUSION_MODEL, TEXT_ENCODER, ModelKind
from . import refusals
from .witness import is_unwritten, origin_of, take_offers

log = logging.getLogger("paged_quant")

_HOSTS_PREFIX = re.compile(r"^(diffusion_model|\w+\.transformer)\.")
_BLOCK = re.compile(r"(.*?\.)(\d+)\.")
_ALWAYS_READ = re.compile(r"\.transformer\.(shared|encoder\.final_layer_norm)\.weight$")
# Parameters whose first values are the right ones.
_PRESET = re.compile(r"\.(logit_scale|freqs_\d)$")
_NEVER_USED = re.compile(
    r"(^|\.)(spiece_model|tekken_model|tokenizer_json|position_ids|logit_scale|inv_freq|text_projection)$"
    r"|(^|\.)(lm_head|decoder|encoder\.embed_tokens)\."
    r"|^(model_ema|loss|per_channel_statistics)\."  # what training left in a VAE
    r"|\.comfy_attention\.config$"  # attention/file_choice.py keeps it
)
# From a tensor's name to that of one which always comes with it.
_PARTNERS = (
    *((r"bias$", "weight"), (r"weight$", "bias"), ("out_layer", "in_layer"), ("linear_2", "linear_1")),
    *(("x_pad_token", "cap_pad_token"), ("modulation_txt", "modulation_img")),
)


class Audit:
    """Keys are those of the whole model's state dict."""

    def __init__(self, model: nn.Module, kind: ModelKind, files: Sequence[quant.Checkpoint]) -> None:
        self._model, self._kind, self._files = model, kind, files
        self._name = refusals.names_of(files)
        self._modules: dict[str, nn.Module] = dict(self._model.named_modules(remove_duplicate=False))
        self._supplied: dict[str, int] = {}
        self._unused: dict[str, int] = {}
        self.missing: dict[str, None] = {}
        distinct = list(self._model.named_modules())
        for path, module in distinct:
            self._read_offers(path + "." if path else "", module)
        for path, module in distinct:
            self._read_adoption(path + ".", module)
        self.missing = dict.fromkeys(self._needed())

    def check(self) -> None:
        self._check_contributions()
        # First, since the other model that the host then builds has holes too.
        if self._kind is DIFFUSION_MODEL:
            self._refuse_lost_signs(self._files[0])
        self._refuse_holes()
        if self._kind is TEXT_ENCODER:
            self._refuse_unused_in_every_block()
        if unused := [key for key in self._unused if not _NEVER_USED.search(key)]:
            log.warning(
                "PagedQuant: the model that ComfyUI built has no place for %d tensors of %s, such as %s.",
                *(len(unused), self._name, excerpt(name_in_file(unused[0]), 200)),
            )

    def _read_offers(self, root: str, module: nn.Module) -> None:
        for offer in take_offers(module):
            self.missing |= dict.fromkeys(root + key for key in offer.missing)
            unexpected = set(offer.unexpected)
            for key, origin in offer.origins.items():
                path, _, leaf = (root + key).rpartition(".")
                owner = self._modules.get(path)
                is_stray = owner is not None and is_paged_layer(owner) and owner._parameters.get(leaf) is None
                (self._unused if key in unexpected or is_stray else self._supplied)[root + key] = origin

    def _read_adoption(self, path: str, module: Any) -> None:
        """A paged layer knows what it got, even where the host filled it alone or not at all."""
        if not is_paged_layer(module):
            return
        for leaf in (leaf for leaf, own in module._parameters.items() if own is not None):
            value = getattr(module.adoption, leaf, None)
            if value is None:
                self._supplied.pop(path + leaf, None)
                self.missing[path + leaf] = None
            else:
                self._supplied.setdefault(path + leaf, origin_of(value))

    def _own(self, key: str) -> Tensor | None:
        path, _, leaf = key.rpartition(".")
        value = getattr(self._modules.get(path), leaf, None)
        return value if isinstance(value, Tensor) else None

    def _needed(self) -> Iterator[str]:
        """The missing tensors that are neither tied to a loaded one nor given their values by the model."""
        filled = {id(self._own(key)) for key in self._supplied}
        for key in self.missing:
            path, _, leaf = key.rpartition(".")
            own = self._own(key)
            if own is None or id(own) in filled or not own.numel() or _PRESET.search(key):
                continue
            if leaf in self._modules[path]._parameters or is_unwritten(self._modules[path], leaf):
                yield key

    def _check_contributions(self) -> None:
        """Given a file that it has no use for, the host builds its default encoder, or leaves one empty."""
        used = set(self._supplied.values())
        idle = []
        for file in self._files:  # Of a file that is given twice, the second has nothing left to supply.
            own = set(map(id, file.entries.values()))
            idle += [file] * used.isdisjoint(own)
            used -= own
        encoders = {key.partition(".")[0] for key in self._supplied}
        is_whole = all(key.partition(".")[0] in encoders for key in self.missing)
        if is_whole or (self._supplied and len(self._files) == 1):
            return
        for file in sorted(idle, key=lambda file: refusals.kind_of(file) == "text encoder"):
            if refusals.kind_of(file) != "text encoder" or len(self._files) == 1:
                raise refusals.wrong_kind(file, self._kind.name)
            problem = (
                "the encoders that ComfyUI builds for this `type` and this many files have no use for it"
            )
            raise quant.UnsupportedFile(file.path, problem, "Check `type`, and the files that it needs.")

    def _part(self, key: str) -> str:
        """What a file may leave out whole: an unused branch, a vision tower, an encoder's last blocks."""
        if self._kind is TEXT_ENCODER:
            block = _BLOCK.match(key)
            return block.group() if block else key.rpartition(".")[0]
        if self._kind is not DIFFUSION_MODEL:  # Some VAEs come without their encoder.
            return key.partition(".")[0]
        names = key.split(".")  # diffusion_model, the branch, ..., the leaf
        return ".".join(names[:2]) + "." if len(names) > 3 else ""

    def _refuse_holes(self) -> None:
        present = {self._part(key) for key in self._supplied} | {""}
        layers = {key.rpartition(".")[0] for key in self._supplied}
        candidates = [key for key in self.missing if self._part(key) in present]
        # What several blocks lack alike was left out on purpose, as are Gemma 4's unused k and v.
        alike = Counter(_BLOCK.sub(r"\1*.", key, count=1) for key in candidates)
        holes = [key for key in self.missing if _ALWAYS_READ.search(key) and self._has_some_of(key)]
        for key in candidates:
            path, _, leaf = key.rpartition(".")
            is_paged = is_paged_layer(self._modules[path])
            is_alone = alike[_BLOCK.sub(r"\1*.", key, count=1)] == 1
            is_half_a_layer = path in layers and (is_paged or leaf in ("weight", "bias"))
            if is_half_a_layer or (is_alone and (is_paged or _BLOCK.match(key))):
                holes.append(key)
        if holes:
            layer, _, leaf = name_in_file(holes[0]).rpartition(".")
            more = f", and so are {len(holes) - 1} more tensors" if len(holes) > 1 else ""
            unused = next((name_in_file(key) for key in self._unused if not _NEVER_USED.search(key)), None)
            instead = f". The file has {excerpt(unused, 200)}, which the model does not" if unused else ""
            cause = refusals.suspicion(self._files) if more else ""
            problem = f"its {leaf} is missing{more}{instead}{cause}"
            raise quant.CheckpointError(self._name, problem, refusals.INCOMPLETE, layer or None)

    def _has_some_of(self, key: str) -> bool:
        encoder = key.partition(".")[0] + "."
        return any(other.startswith(encoder) for other in self._supplied)

    def _refuse_unused_in_every_block(self) -> None:
        """A layer in each of the file's blocks and in none of the model's shows that it is another model."""
        in_blocks = filter(None, map(_BLOCK.match, self._unused))
        built = [found for found in in_blocks if found.group()[:-1] in self._modules]
        counts = Counter((found[1][:-1], found.string[found.end() :]) for found in built)
        for (stack, rest), count in counts.items():
            if rest.endswith(".weight") and count == len(self._modules[stack]._modules) > 1:
                problem = (
                    f"each of its blocks has {excerpt(rest)}, which the encoder that ComfyUI built lacks"
                )
                fix = "ComfyUI takes it for another model. Use the encoder that the workflow names."
                raise quant.UnsupportedFile(self._name, problem + refusals.suspicion(self._files), fix)

    def _refuse_lost_signs(self, file: quant.Checkpoint) -> None:
        """Without the one tensor that it knows a part by, the host builds the model without that part."""
        origins = set(self._unused.values())
        unused = [key for key, entry in file.entries.items() if id(entry) in origins]
        blocks = {found.group() for found in filter(None, map(_BLOCK.match, file.entries))}
        guesses = {
            partner: refusals.shape_only(file.entries[key])
            for key in unused
            for partner in _partners(key, blocks)
            if partner not in file.entries
        }
        if not guesses:
            return
        state = refusals.shapes_of(file)
        detected = refusals.diffusion_config(state, file.metadata)

        def matters(keys: Sequence[str]) -> bool:
            return bool(
                refusals.diffusion_config(state | {k: guesses[k] for k in keys}, file.metadata) != detected
            )

        keys = list(guesses)
        if detected is None or not matters(keys):
            return
        while len(keys) > 1:
            half = len(keys) // 2
            keys = keys[:half] if matters(keys[:half]) else keys[half:]
        layer, _, leaf = keys[0].rpartition(".")
        problem = f"its {excerpt(leaf)} is missing, and without it ComfyUI leaves a part of the model out"
        raise quant.CheckpointError(file.path, problem, refusals.INCOMPLETE, layer or None)


def is_paged_layer(module: nn.Module) -> bool:
    return hasattr(module, "adoption")


def name_in_file(key: str) -> str:
    return _HOSTS_PREFIX.sub("", key)


def _partners(key: str, blocks: set[str]) -> Iterator[str]:
    yield from (re.sub(pattern, partner, key) for pattern, partner in _PARTNERS)
    # The host counts blocks up to the first that is absent.
    if (block := _BLOCK.match(key)) and block[2].strip("0") and len(block[2]) < 6:
        previous = f"{block[1]}{int(block[2]) - 1}."
        if previous not in blocks:
            yield previous + key[block.end() :]
