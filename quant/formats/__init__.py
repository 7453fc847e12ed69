"""The built-in formats. A new one is a file here and an entry below."""

from __future__ import annotations

from ..layout import register_layout_class
from .fp8 import Fp8E4M3Layout, Fp8E5M2Layout
from .gguf import GGUF_LAYOUTS
from .grouped import W4A8Layout, W6A8Layout
from .int8 import Int8Layout
from .mxfp8 import Mxfp8Layout
from .nvfp4 import Nvfp4Layout
from .w4a4 import ConvRotW4A4Layout

for _layout in (
    Fp8E4M3Layout,
    Fp8E5M2Layout,
    Int8Layout,
    Nvfp4Layout,
    Mxfp8Layout,
    ConvRotW4A4Layout,
    W4A8Layout,
    W6A8Layout,
    *GGUF_LAYOUTS,
):
    register_layout_class(_layout.name, _layout)
