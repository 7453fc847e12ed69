"""Nodes that disturb a Flux model's attention, or call the host's attention from inside its step."""

from __future__ import annotations

import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import comfy.ldm.modules.attention as host
import torch
from torch import Tensor

from .for_blocks import TEXT, _resolve, _set_until_restored
from .probe import ANY, COUNT, MODEL, NONCE, Probe

_errors: dict[str, list[float]] = {}
_sparsities: set[tuple[float, ...]] = set()
_CHECKS = ".nodes.host.attention.checks:Checks"


def _step(options: dict[str, Any]) -> int:
    return int((options["sample_sigmas"].cpu() > 1.001 * options["sigmas"].max().cpu()).sum())


class ProbeAttentionTrouble(Probe):
    """`troubles` is JSON: a list of {what, block, steps, conds}, for single blocks. Left out, the last two
    mean all. `what` is "sharp" (a softmax that int8 cannot follow), "skip" (as a cache does) or "oom" (once).
    """

    INPUTS = {"model": MODEL, "troubles": TEXT, "nonce": NONCE}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any, troubles: str, nonce: str) -> tuple[Any]:
        clone, waiting = model.clone(), json.loads(troubles)

        def due(what: str, block: int, options: dict[str, Any]) -> list[dict[str, Any]]:
            # Reading the step cuts a fused block, and so adds a rounding. It does that with any troubles.
            step = _step(options)
            here = (each for each in waiting if (each["what"], each["block"]) == (what, block))
            return [each for each in here if "steps" not in each or step in each["steps"]]

        def patch(q: Tensor, k: Tensor, v: Tensor, extra_options: dict[str, Any], **_: Any) -> dict[str, Any]:
            block = extra_options["block_index"] if extra_options["block_type"] == "single" else -1
            for trouble in due("oom", block, extra_options):
                waiting.remove(trouble)
                raise torch.cuda.OutOfMemoryError("CUDA out of memory, as a test asked")
            for trouble in due("sharp", block, extra_options):
                conds, q = extra_options["cond_or_uncond"], q.clone()
                for cond, own in zip(conds, q.chunk(len(conds)), strict=True):
                    own *= 300 if cond in trouble.get("conds", conds) else 1
            return {"q": q}

        def skipping(block: int) -> Callable[..., Any]:
            return lambda given, extra: (
                given if due("skip", block, given["transformer_options"]) else extra["original_block"](given)
            )

        clone.set_model_patch(patch, "attn1_patch")
        for block in {each["block"] for each in waiting if each["what"] == "skip"}:
            clone.set_model_patch_replace(skipping(block), "dit", "single_block", block)
        return (clone,)


def _forms(like: Tensor, tokens: int) -> Iterator[tuple[str, list[Tensor], dict[str, Any]]]:
    generator, keys = torch.Generator().manual_seed(0), tokens + 9

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(like)

    flat = [normal(2, length, 4 * 64) for length in (tokens, keys, keys)]
    split = [each.unflatten(2, (4, 64)).transpose(1, 2) for each in flat]
    by_heads = {"skip_reshape": True}
    allowed = normal(2, 1, 1, keys) > 0
    yield "flat", flat, {}
    yield "by heads", split, by_heads
    yield "result by heads", split, by_heads | {"skip_output_reshape": True}
    yield "strided", [each.mT.contiguous().mT for each in split], by_heads
    yield "bool mask", flat, {"mask": allowed}
    yield "repeated mask", flat, {"mask": allowed[:, 0].expand(-1, tokens, -1)}
    yield "float mask", flat, {"mask": normal(2, 1, keys).masked_fill(allowed[:, 0], -math.inf)}
    yield "shared mask", flat, {"mask": normal(1, keys)}
    if hasattr(host, "AttentionTensorContainer"):  # older hosts' functions ignore the last two
        yield "containers", split, by_heads
        yield "scale", flat, {"scale": 0.05}
        yield "grouped", [flat[0], *(each[..., :128] for each in flat[1:])], {"enable_gqa": True}
    yield "exact: dense mask", flat, {"mask": normal(2, 1, tokens, keys)}
    yield "exact: full precision", flat, {"low_precision_attention": False}
    yield "exact: unknown keyword", flat, {"window": 3}
    yield "exact: few keys", [flat[0], *(each[:, :9] for each in flat[1:])], {}
    yield "exact: narrow heads", [each[..., : 4 * 40] for each in flat], {}
    yield "exact: gradients", flat, {}
    if like.is_cuda:
        yield "exact: upcast", flat, {"attn_precision": torch.float32}


class ProbeAttentionForms(Probe):
    """In each step, calls the host's attention in many forms, with the step's options and without."""

    INPUTS = {"model": MODEL, "tokens": ("INT", {}), "nonce": NONCE}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any, tokens: int, nonce: str) -> tuple[Any]:
        def compare(name: str, qkv: list[Tensor], keywords: dict[str, Any], options: dict[str, Any]) -> float:
            expected = host.attention_pytorch(*qkv, 4, **keywords)
            given = [host.AttentionTensorContainer(each) for each in qkv] if name == "containers" else qkv
            result = host.attention_pytorch(*given, heads=4, transformer_options=options, **keywords)
            assert (result.shape, result.requires_grad) == (expected.shape, expected.requires_grad), name
            assert given is qkv or all(each.tensor is None for each in given), "a container is still full"
            return float((result - expected).detach().float().norm() / expected.detach().float().norm())

        def patch(q: Tensor, k: Tensor, v: Tensor, extra_options: dict[str, Any], **_: Any) -> dict[str, Any]:
            is_first = (extra_options["block_type"], extra_options["block_index"]) == ("single", 0)
            for name, qkv, keywords in _forms(q, tokens) if is_first else ():
                trains = "gradients" in name
                with torch.inference_mode(not trains), torch.set_grad_enabled(trains):
                    own = [each.clone().requires_grad_() for each in qkv] if trains else qkv
                    _errors.setdefault(name, []).append(compare(name, own, keywords, extra_options))
            return {}

        _errors.clear()
        clone = model.clone()
        clone.set_model_patch(patch, "attn1_patch")
        return (clone,)


class ProbeAttentionErrors(Probe):
    """What ProbeAttentionForms found, and whether `model` has come to hold an override."""

    INPUTS = {"after": ANY, "model": MODEL}
    OUTPUT_NODE = True

    def run(self, after: Any, model: Any) -> dict[str, Any]:
        holds = "optimized_attention_override" in model.model_options["transformer_options"]
        return {"ui": {"errors": [dict(_errors)], "holds_an_override": [holds]}}


def _in_an_extension(q: Tensor, k: Tensor, v: Tensor, *args: Any, **keywords: Any) -> Tensor:
    """Twice the exact result. It first asks for addresses in C++, as the kernels of other packs do."""
    q, k, v = (torch.from_dlpack(torch.utils.dlpack.to_dlpack(each)) for each in (q, k, v))
    result: Tensor = host.attention_pytorch(q, k, v, *args, **keywords)
    return 2 * result


def attention_comfy_kitchen_sol(*args: Any, tau: Any = 1.0, sinks: Any = None, **keywords: Any) -> Any:
    """Has the name of a newer host's sparse function, and gives the exact result."""
    return host.attention_pytorch(*args, **keywords)


def _function(name: str) -> Any:
    """A JSON object gives the sparse function, with those settings bound."""
    if name.startswith("{"):
        return functools.partial(host.wrap_attn(attention_comfy_kitchen_sol), **json.loads(name))
    return _in_an_extension if name == "extension" else getattr(host, f"attention_{name}")


class ProbeAttentionBackend(Probe):
    """`ModelAttentionBackend` with any of the host's functions, even one that this machine cannot run."""

    INPUTS = {"model": MODEL, "function": TEXT}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any, function: str) -> tuple[Any]:
        clone = model.clone()
        clone.set_model_optimized_attention(_function(function))
        return (clone,)


class ProbeSparseAttention(Probe):
    """Has a kernel of its own below a sigma. Above, it hands on to an earlier override or to the host."""

    INPUTS = {"model": MODEL, "below": ("FLOAT", {"max": 1e9})}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any, below: float) -> tuple[Any]:
        clone = model.clone()
        options = clone.model_options["transformer_options"]
        earlier = options.get("optimized_attention_override")

        def sparse(usual: Any, *args: Any, **keywords: Any) -> Any:
            if float(keywords["transformer_options"]["sigmas"][0]) < below:
                return _in_an_extension(*args, **keywords)
            return earlier(usual, *args, **keywords) if earlier else usual(*args, **keywords)

        options["optimized_attention_override"] = sparse
        return (clone,)


class ProbeFileChoice(Probe):
    """Gives a block the module in which a newer host keeps a file's or a LoRA's choice of attention."""

    INPUTS = {"model": MODEL, "path": TEXT, "function": TEXT}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any, path: str, function: str) -> tuple[Any]:
        choice: Any = torch.nn.Module()
        choice.function = _function(function) if function else None
        model.get_model_object(f"diffusion_model.{path}").comfy_attention = choice
        return (model,)


def _before_each_check(look: Callable[[Any, Tensor], None]) -> None:
    """`look` gets the sparsity and the result of each sparse call that is not made in pieces."""
    owner, name = _resolve(f"{_CHECKS}.judge")
    judge = getattr(owner, name)

    def looking(checks: Any, slots: Any, operands: Any, result: Tensor) -> Any:
        if operands.sparsity:
            look(operands.sparsity, result)
        return judge(checks, slots, operands, result)

    _set_until_restored(owner, name, looking)


class ProbeSparsities(Probe):
    """Gives the kinds of sparse call since it last ran: tau, the exact keys, and the dense queries' ends."""

    INPUTS = {"nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, nonce: str) -> dict[str, Any]:
        def note(sparsity: Any, _result: Tensor) -> None:
            tau, keys, queries, _ = sparsity
            _sparsities.add((tau, keys, queries.start, queries.stop))

        found = sorted(_sparsities)
        _sparsities.clear()
        _before_each_check(note)
        return {"ui": {"sparsities": found}}


class ProbeSpoilSparse(Probe):
    """After so many sparse calls, each has a value that is no number."""

    INPUTS = {"from_call": COUNT, "nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, from_call: int, nonce: str) -> tuple[()]:
        calls = itertools.count()

        def spoil(_sparsity: Any, result: Tensor) -> None:
            if next(calls) >= from_call:
                result[0, result.shape[1] // 3, 5] = math.nan

        _before_each_check(spoil)
        return ()


class ProbeAttentionOrder(Probe):
    """Sets the order in which torch tries its four kernels of attention, and reports the former one."""

    INPUTS = {"order": TEXT, "nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, order: str, nonce: str) -> dict[str, Any]:
        former = torch._C._get_sdp_priority_order()
        torch._C._set_sdp_priority_order([*map(int, order.split()), *former[4:]])
        return {"ui": {"former": former[:4]}}
