"""How to sample each family of diffusion models, at full size and as a miniature.

name = models.model("h3_tiny", "int8_convrot")
graph.record(graph.sample(graph.model(name), SAMPLING["h3_tiny"]))
"""

from __future__ import annotations

from .graph import Sampling

# By architecture. Flux, Wan and LTX pad their text; the others get a prompt of a usual length.
SAMPLING = {
    "flux": Sampling(1024, 1024, tokens=512, context_dim=4096),
    "flux_tiny": Sampling(),
    "flux2_klein": Sampling(1024, 1024, tokens=512, context_dim=7680),
    "flux2_tiny": Sampling(),
    "z_image": Sampling(1024, 1024, tokens=128, context_dim=2560),
    "z_image_shallow": Sampling(32, 32, steps=1, tokens=4, context_dim=2560),
    "z_image_tiny": Sampling(),
    "krea2": Sampling(1024, 1024, tokens=128, context_dim=12 * 2560),
    "krea2_tiny": Sampling(context_dim=3 * 320),
    "qwen_image": Sampling(1024, 1024, tokens=128, context_dim=3584),
    "qwen_image_shallow": Sampling(32, 32, steps=1, tokens=4, context_dim=3584),
    "qwen_image_tiny": Sampling(),
    "wan_14b": Sampling(832, 480, frames=33, tokens=512, context_dim=4096),
    "wan_tiny": Sampling(frames=5, context_dim=4096),
    "h3": Sampling(864, 480, frames=124, tokens=128, context_dim=5120, audio="h3"),
    "h3_tiny": Sampling(96, 64, frames=5, audio="h3"),
    "ltx": Sampling(1280, 704, frames=121, tokens=128, context_dim=4096 + 2048, audio="ltx"),
    "ltx_tiny": Sampling(96, 64, frames=9, context_dim=512 + 256, audio="ltx"),
    "sdxl": Sampling(1024, 1024, cfg=5.0, tokens=77, context_dim=2048, pooled_dim=1280),
}
TINY_MODELS = tuple(architecture for architecture in SAMPLING if architecture.endswith("_tiny"))
