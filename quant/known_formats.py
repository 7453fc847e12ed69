"""The formats that can be read, by name."""

from __future__ import annotations

from .errors import UnsupportedLayout, excerpt
from .packed import Layout, Options, PlainLayout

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
