"""The built-in formats. A new one is a file here and an entry below."""

from __future__ import annotations

from ..known_formats import register_layout_class
from ..packed import Layout
from .blockwise import BLOCKWISE_LAYOUTS
from .fp8 import Fp8E4M3Layout, Fp8E5M2Layout
from .gguf import GGUF_LAYOUTS
from .gguf_rare import RARE_GGUF_LAYOUTS
from .grouped import W3A8Layout, W4A8Layout, W5A8Layout, W6A8Layout
from .int8 import Int8Layout
from .mxfp8 import Mxfp8Layout
from .nvfp4 import Nvfp4Layout
from .w4a4 import ConvRotW4A4Layout

_BUILT_IN: tuple[type[Layout], ...] = (
    Fp8E4M3Layout,
    Fp8E5M2Layout,
    Int8Layout,
    Nvfp4Layout,
    Mxfp8Layout,
    ConvRotW4A4Layout,
    W3A8Layout,
    W4A8Layout,
    W5A8Layout,
    W6A8Layout,
    *BLOCKWISE_LAYOUTS.values(),
    *GGUF_LAYOUTS,
    *RARE_GGUF_LAYOUTS,
)
for _layout in _BUILT_IN:
    register_layout_class(_layout.name, _layout)
