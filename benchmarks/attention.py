"""Times our int8 attention beside the exact kernels and comfy-kitchen's. docs/attention.md has the method."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable

import torch
from kernels import BF16, GPU, measure
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from paged_quant.quant.attention import plan_attention
from paged_quant.quant.kernels.card import HOPPER, describe

# Tokens, heads and the size of a head: Flux.1 at 1024 px, H3 at 864x480x124, Wan at 832x480x81, and SDXL.
SIZES = ((4608, 24, 128), (15488, 56, 128), (33600, 40, 128), (4096, 20, 64))
Attention = Callable[[Tensor, Tensor, Tensor], object]


def exact(backend: SDPBackend, *qkv: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return functional.scaled_dot_product_attention(*(each.transpose(1, 2) for each in qkv))


def rivals(head: int) -> dict[str, Attention]:
    found: dict[str, Attention] = {
        "FlashAttention 2": functools.partial(exact, SDPBackend.FLASH_ATTENTION),
        "cuDNN": functools.partial(exact, SDPBackend.CUDNN_ATTENTION),
    }
    if importlib.util.find_spec("comfy_kitchen"):
        import comfy_kitchen

        found["kitchen"] = lambda *qkv: comfy_kitchen.int8_attention(*(each.transpose(1, 2) for each in qkv))
    found["mma"] = plan_attention(head, BF16, GPU, capability=(8, 0))
    if describe(GPU).target == HOPPER:
        found["wgmma"] = plan_attention(head, BF16, GPU)
    return found


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    print(f"{torch.cuda.get_device_name(GPU)}, torch {torch.__version__}. TOPS, quantizing included:")
    for tokens, heads, head in SIZES:
        qkv = [torch.randn((1, tokens, heads, head), dtype=BF16, device=GPU) for _ in range(3)]
        work = 4 * tokens**2 * heads * head
        rates = (
            f"{name} {work / measure(functools.partial(attention, *qkv))[0] / 1e6:.0f}"
            for name, attention in rivals(head).items()
        )
        print(f"{tokens} tokens, {heads} heads of {head}: " + ", ".join(rates), flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
