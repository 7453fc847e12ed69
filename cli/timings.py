"""Times the matmul routes and the attention kernels on this card, against the ones that `auto` takes."""

from __future__ import annotations

import contextlib
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import quant
from ..quant.attention import plan_attention
from ..quant.formats.gguf import GgufLayout
from ..quant.kernels.card import HOPPER, Card
from ..quant.ops import Request, Unsupported
from ..quant.ops.arithmetic import routes_of
from ..quant.ops.planner import plan_first_of
from ..runtime.out_of_memory import is_out_of_memory

#: A picture of a megapixel in a layer of Flux, and a short clip in some of a video model's heads.
ROWS, SIDE = 4096, 3072
TOKENS, HEADS, HEAD = 8192, 12, 128
#: One for each set of routes.
FORMATS = ("float8_e4m3fn", "int8_convrot", "nvfp4", "mxfp8", "gguf_q4_0", "gguf_q8_0", "plain")

_ROUNDS, _CALLS = 5, 4
# A smaller lead may be the card's clock wandering.
_CLEAR_LEAD = 1.1
# In ComfyUI's order of preference.
_EXACT_KERNELS = {
    "FlashAttention": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}


class Entrant(NamedTuple):
    name: str
    #: How to take it on a loader. Empty if no setting does.
    setting: str
    run: Callable[[], Tensor]


def matmul_entrants(format: str, dtype: torch.dtype, card: Card) -> list[Entrant]:
    """The first is what `auto` takes."""
    weight = _random_weight(format, dtype, card.device)
    x = torch.randn(ROWS, SIDE, device=card.device).to(dtype)
    chosen = partial(
        quant.plan_linear,
        weight,
        dtype,
        card.device,
        capability=divmod(card.generation, 10),
        round_floats=True,
    )
    plans = [("", chosen()), ("matmul=exact", chosen("exact"))]
    plans += [(f"kernels={kernels}", chosen("auto", kernels)) for kernels in _families(card)]
    plans.append(("matmul=fast, at some cost in accuracy", chosen("fast")))
    for route in routes_of(weight, card.generation)[0]:
        if route.arithmetic is not None:
            plans.append(("", plan_first_of([route.arithmetic], Request(weight, dtype, card), "native")))
    entrants: dict[str, Entrant] = {}
    for setting, plan in plans:
        if plan.kernel not in entrants and not (entrants and plan.fallback):
            # The plan holds only the addresses of the weight's tensors.
            run = partial(_call, plan.bind(weight.tensors, None, None), x, weight)
            entrants[plan.kernel] = Entrant(plan.kernel, setting, run)
    return list(entrants.values())


def attention_entrants(dtype: torch.dtype, card: Card) -> tuple[list[Entrant], list[Entrant]]:
    """Those of a model whose attention may be int8, and the exact ones. Each list starts with `auto`'s."""
    q, k, v = torch.randn(3, 1, TOKENS, HEADS, HEAD, device=card.device, dtype=dtype)
    by_heads = [each.transpose(1, 2) for each in (q, k, v)]
    exact = [
        Entrant(name, "", partial(_exact, backend, *by_heads)) for name, backend in _EXACT_KERNELS.items()
    ]
    exact = list(filter(_runs, exact))
    if card.generation == HOPPER and exact:
        exact[0] = exact[0]._replace(setting="attention=host")
        exact.sort(key=lambda entrant: entrant.name != "cuDNN")

    int8 = []
    with contextlib.suppress(Unsupported):
        plan = plan_attention(HEAD, dtype, card.device, capability=divmod(card.generation, 10))
        int8.append(Entrant(plan.kernel, "", partial(plan, q, k, v)))
    if "kitchen" in _families(card):
        setting = "attention=host, with ComfyUI started with --use-ck-attention"
        int8 += filter(_runs, [Entrant("int8 comfy-kitchen", setting, partial(_kitchens, *by_heads))])
    return [*int8, *(entrant._replace(setting="attention=exact") for entrant in exact[:1])], exact


def race(entrants: Sequence[Entrant], device: torch.device) -> list[float]:
    """Each one's median seconds for a call. They take turns, so that a card that warms up favours none."""

    def burst(entrant: Entrant) -> float:
        start = time.perf_counter()
        for _ in range(_CALLS):
            entrant.run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / _CALLS

    _warm_up, *rounds = ([burst(entrant) for entrant in entrants] for _ in range(1 + _ROUNDS))
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def verdict(entrants: Sequence[Entrant], seconds: Sequence[float]) -> str | None:
    """What to say if one is clearly faster than the first. One that a setting takes is of more use."""
    ahead = [
        (e, seconds[0] / own)
        for e, own in zip(entrants, seconds, strict=True)
        if own * _CLEAR_LEAD < seconds[0]
    ]
    if not ahead:
        return None
    best, lead = max(ahead, key=lambda pair: (bool(pair[0].setting), pair[1]))
    advice = (
        f"Take it with {best.setting}." if best.setting else "No setting takes it, so please report this."
    )
    return f"{best.name} is {lead:.1f} times as fast as auto's choice. {advice}"


def report(dtype: torch.dtype, card: Card) -> Iterator[tuple[str, str]]:
    def rows(title: str, size: str, entrants: Sequence[Entrant]) -> Iterator[tuple[str, str]]:
        seconds = race(entrants, card.device)
        yield title, size
        for place, (entrant, own) in enumerate(zip(entrants, seconds, strict=True)):
            yield f"  {1e3 * own:.3f} ms", entrant.name + ("" if place else " (auto)")
        if faster := verdict(entrants, seconds):
            yield "  FASTER", faster

    for format in FORMATS:
        title = "16-bit floats" if format == "plain" else format
        yield from rows(title, f"{ROWS} rows, {SIDE} x {SIDE}", matmul_entrants(format, dtype, card))
    for title, entrants in zip(
        ("attention", "exact attention"), attention_entrants(dtype, card), strict=True
    ):
        if entrants:
            yield from rows(title, f"{TOKENS} tokens, {HEADS} heads of {HEAD}", entrants)


def _families(card: Card) -> tuple[str, ...]:
    """ComfyUI switches comfy-kitchen's kernels off under a torch built for CUDA 12."""
    has_kitchen = card.is_cuda and int(str(torch.version.cuda).partition(".")[0]) >= 13
    return ("native", "kitchen") if has_kitchen else ("native",)


def _random_weight(format: str, dtype: torch.dtype, device: torch.device) -> quant.PackedWeight:
    """Not zeros, on which a card draws less power and so runs faster."""
    if format in quant.WRITABLE_FORMATS:
        return quant.plan_quantize(format, device)(0.02 * torch.randn(SIDE, SIDE, device=device, dtype=dtype))
    layout = quant.get_layout_class(format)
    if not issubclass(layout, GgufLayout):
        return quant.PackedWeight.plain(0.02 * torch.randn(SIDE, SIDE, device=device, dtype=dtype))
    blocks = torch.randint(256, (SIDE**2 // layout.block_values, layout.block_bytes), dtype=torch.uint8)
    blocks[:, layout.factors] = torch.tensor([1e-3], dtype=torch.float16).view(torch.uint8)
    return layout.read({"weight": blocks.view(SIDE, -1).to(device)}, {})


def _call(linear: Callable[[Tensor], Tensor], x: Tensor, _alive: object) -> Tensor:
    return linear(x)


def _exact(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def _kitchens(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    import comfy_kitchen

    if not comfy_kitchen.int8_attention_is_available(q.device):
        raise Unsupported("comfy-kitchen has no int8 attention for this card")
    result: Tensor = comfy_kitchen.int8_attention(q, k, v)
    return result


def _runs(entrant: Entrant) -> bool:
    """The only way to ask whether this build has a kernel for this card."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch gives its reasons for each kernel that it passes over
            entrant.run()
    except (ImportError, AttributeError, RuntimeError, Unsupported) as error:
        if is_out_of_memory(error):
            raise
        return False
    return True
