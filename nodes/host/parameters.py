"""A paged layer's weight and bias as other packs see them, and as they may have changed them."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from ...runtime import LazyWeight, PagedLayer
from ...runtime.writes import Origin, Window

_PATCHED = (
    "{} cannot be changed in place while a LoRA or another patch is loaded on it: its values include the "
    "patch. Use the patcher's `add_patches`, or unload the models first."
)


class Slot:
    """One parameter. Patches go on top of its `base`, which all clones of the model share."""

    def __init__(
        self, layer: PagedLayer, name: str, stored: LazyWeight | None, on_change: Callable[[], None]
    ) -> None:
        self._layer, self._name, self._on_change = layer, name, on_change
        self._file: Origin | None = None
        #: Our view of the file or of a private copy, or else what another pack has assigned.
        self.base: Tensor | None = None
        if stored is not None:
            self._file = Origin(stored.load, stored.dtype, on_change)
            self.base = as_parameter(LazyWeight.over(self._file, stored.shape, stored.device))
        #: What the module was last given.
        self.shown: Tensor | None = self.base
        #: The attributes of `shown`, which `swap_tensors` exchanges along with its values.
        self._state = getattr(self.shown, "__dict__", None)
        self._entry: Tensor | None = None

    @property
    def is_the_files(self) -> bool:
        base, file = self.base, self._file
        if base is None or file is None:
            return base is None and file is None
        return file.private is None and getattr(base, "source", None) is file

    @property
    def is_patched(self) -> bool:
        return self.shown is not self.base

    def is_shown(self, value: Tensor | None) -> bool:
        return value is self.shown and getattr(value, "__dict__", None) is self._state

    def is_unchanged_by(self, value: Tensor) -> bool:
        """Whether `value` is this very parameter, as from the layer's own `state_dict()`."""
        return value is self.shown or (value is self._entry and self.is_the_files)

    def adopt(self, value: Tensor | None) -> bool:
        """Takes an assigned parameter as the base. False for a patched view that is only being put back."""
        slot, base = getattr(value, "paged_quant_patch_of", (None, None))
        self.base = base if slot is self._on_change else value
        return slot is not self._on_change

    def show(self) -> Tensor | None:
        """The base under the layer's present patch, on the model's present device."""
        base, device = self.base, self._layer.model.device
        source = base.source if isinstance(base, LazyWeight) else None
        if base is not None and source and source.on_change is self._on_change and base.device != device:
            base = self.base = as_parameter(LazyWeight.over(source, base.shape, device))
        self.shown = base if base is None else self._patched(base, device)
        self._state = getattr(self.shown, "__dict__", None)
        return self.shown

    def entry(self) -> Tensor | None:
        """For `state_dict()`: the same values, but not the parameter itself."""
        shown = self.shown
        if shown is None or self.is_patched:
            return shown
        return self.stored() if self.is_the_files else shown.detach()

    def stored(self) -> Tensor:
        """The file's values, where they lie if they are floats. Kept, since the host asks so often."""
        entry, base, layer = self._entry, self.base, self._layer
        assert base is not None
        moved = isinstance(entry, LazyWeight) and entry.device != base.device
        if entry is None or getattr(entry, "source", None) is not self._file or moved:
            floats = layer.bias if self._name == "bias" else _floats(layer)
            entry = self._entry = base.detach() if floats is None else self._window(floats)
        return entry

    def _window(self, floats: Tensor) -> Window:
        window, reference = Window(floats, self._file), weakref.ref(self)

        def forget() -> None:
            """The copy is to go when whoever asked for it is done."""
            if (slot := reference()) is not None:
                slot._entry = None

        window.on_copy = forget
        return window

    def _patched(self, base: Tensor, device: torch.device) -> Tensor:
        layer, patch, is_bias = self._layer, self._layer.patch, self._name == "bias"
        if patch is None or not (patch.bias if is_bias else patch.changes_weight):
            return base
        if self.is_the_files:
            view = layer.views(device, base.dtype, patch)[self._name]
        else:

            def load(device: torch.device, dtype: torch.dtype) -> Tensor:
                staged = (patch is layer.patch and layer.staged) or patch
                apply = patch.bias if is_bias and patch.bias else patch.origin or staged.apply
                return apply(base.detach().to(device, torch.float32, copy=True)).to(dtype)

            shape = patch.shape or base.shape
            view = LazyWeight(shape[:1] if is_bias and base.ndim == 1 else shape, base.dtype, device, load)
        view.refusal = _PATCHED.format(f"{layer.name}.{self._name}")
        view.paged_quant_patch_of = self._on_change, base  # type: ignore[attr-defined]
        return as_parameter(view)


def _floats(layer: PagedLayer) -> Tensor | None:
    stored = layer.weight.tensors
    is_whole = layer.weight.is_plain and len(stored) == 1 and stored["weight"].shape == layer.weight.shape
    return stored["weight"] if is_whole else None


def as_parameter(view: LazyWeight) -> LazyWeight:
    """`nn.Parameter(view)` sets the same mark, but on a detached copy, which is another object."""
    view._is_param = True  # type: ignore[attr-defined]
    return view
