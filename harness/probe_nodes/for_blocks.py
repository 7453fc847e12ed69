"""Nodes that change a model's blocks as other packs do, or as a later ComfyUI might."""

from __future__ import annotations

import functools
import importlib
import inspect
import json
import textwrap
from types import CodeType, FunctionType, MethodType
from typing import Any

import comfy.model_base
import comfy.ops
import torch

import nodes

from .probe import COUNT, MODEL, NONCE, Probe

TEXT: tuple[str, dict[str, Any]] = ("STRING", {})
_originals: list[tuple[Any, str, Any]] = []


def _set_until_restored(owner: Any, name: str, value: Any) -> None:
    _originals.append((owner, name, inspect.getattr_static(owner, name)))
    setattr(owner, name, value)


def _resolve(path: str) -> tuple[Any, str]:
    """The owner and the name of "module:Class.name". A module that starts with a dot is the pack's."""
    module, _, attributes = path.partition(":")
    pack = nodes.NODE_CLASS_MAPPINGS["LoadQuantizedModel"].__module__.rpartition(".nodes.")[0]
    *owners, name = attributes.split(".")
    return functools.reduce(
        getattr, owners, importlib.import_module(pack * module.startswith(".") + module)
    ), name


class ProbeEditHost(Probe):
    """Compiles one of the host's functions again in its own module, with a piece of its text replaced."""

    INPUTS = {"function": TEXT, "old": TEXT, "new": TEXT, "nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, function: str, old: str, new: str, nonce: str) -> tuple[()]:
        owner, name = _resolve(function)
        original = getattr(owner, name)
        source = textwrap.dedent(inspect.getsource(original))
        if old not in source:
            raise ValueError(f"{function} has no {old!r}")
        module = compile(source.replace(old, new), original.__code__.co_filename, "exec")
        code = next(constant for constant in module.co_consts if isinstance(constant, CodeType))
        _set_until_restored(
            owner, name, FunctionType(code, original.__globals__, name, original.__defaults__)
        )
        return ()


class ProbeWrapHost(Probe):
    """Replaces one of the host's functions with one of this pack's that doubles its result."""

    INPUTS = {"function": TEXT, "nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, function: str, nonce: str) -> tuple[()]:
        owner, name = _resolve(function)
        original = getattr(owner, name)
        _set_until_restored(owner, name, functools.wraps(original)(lambda *a, **k: 2 * original(*a, **k)))
        return ()


class ProbeSetResult(Probe):
    """Has a function do nothing but return a value, which is given as JSON."""

    INPUTS = {"function": TEXT, "result": TEXT, "nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, function: str, result: str, nonce: str) -> tuple[()]:
        _set_until_restored(*_resolve(function), lambda *_, **__: json.loads(result))
        return ()


class ProbeBreakFunction(Probe):
    """Has a function raise this error or, without one, give NaN."""

    INPUTS = {"function": TEXT, "error": TEXT, "nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, function: str, error: str, nonce: str) -> tuple[()]:
        owner, name = _resolve(function)
        original = getattr(owner, name)

        def broken(*args: Any, **kwargs: Any) -> Any:
            if error:
                raise RuntimeError(error)
            return original(*args, **kwargs) * torch.nan

        _set_until_restored(owner, name, broken)
        return ()


class ProbeSetFlag(Probe):
    """As if it had been on the command line, for code that reads it later."""

    INPUTS = {"name": TEXT, "nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, name: str, nonce: str) -> tuple[()]:
        _set_until_restored(*_resolve(f"comfy.cli_args:args.{name}"), True)
        return ()


class ProbeSetNumber(Probe):
    INPUTS = {"name": TEXT, "value": COUNT, "nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, name: str, value: int, nonce: str) -> tuple[()]:
        _set_until_restored(*_resolve(name), value)
        return ()


class ProbeSetDefaults(Probe):
    """Gives a class, such as a model's configuration, the keyword arguments in a JSON object."""

    INPUTS = {"name": TEXT, "keywords": TEXT, "nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, name: str, keywords: str, nonce: str) -> tuple[()]:
        owner, name = _resolve(name)
        _set_until_restored(owner, name, functools.partial(getattr(owner, name), **json.loads(keywords)))
        return ()


class ProbeRestore(Probe):
    """Undoes those above."""

    INPUTS = {"nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, nonce: str) -> tuple[()]:
        while _originals:
            setattr(*_originals.pop())
        return ()


class ProbeClearCache(Probe):
    INPUTS = {"function": TEXT, "nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, function: str, nonce: str) -> tuple[()]:
        getattr(*_resolve(function)).cache_clear()
        return ()


class ProbeUnloadModels(Probe):
    """What packs' nodes do to clear the card after a sampler."""

    INPUTS = {"latent": ("LATENT",)}
    RETURN_TYPES = ("LATENT",)

    def run(self, latent: Any) -> tuple[Any]:
        getattr(*_resolve("comfy.model_management:unload_all_models"))()
        return (latent,)


class ProbeDoubleForward(Probe):
    """Gives one module a forward of this pack's: its class's, with the result doubled."""

    INPUTS = {"model": MODEL, "path": TEXT}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any, path: str) -> tuple[Any]:
        clone, module = model.clone(), model.get_model_object(f"diffusion_model.{path}")
        forward = MethodType(lambda *args, **kwargs: 2 * type(module).forward(*args, **kwargs), module)
        clone.add_object_patch(f"diffusion_model.{path}.forward", forward)
        return (clone,)


class ProbeAwkwardForward(Probe):
    """Has one module's result go through code that a recording cannot see into."""

    INPUTS = {"model": MODEL, "path": TEXT, "kind": TEXT}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any, path: str, kind: str) -> tuple[Any]:
        def in_an_extension(x: torch.Tensor) -> torch.Tensor:
            # This asks for the address in C++, as the kernels of other packs do.
            return torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)) * 2

        def after_a_read(x: torch.Tensor) -> torch.Tensor:
            return in_an_extension(x + (x.max().item() > 0))

        def sorting(x: torch.Tensor) -> torch.Tensor:
            return x.sort(dim=1).values

        compiled = torch.compile(lambda x: x.tanh() * 2, backend="eager", fullgraph=True)
        change = {"extension": in_an_extension, "late": after_a_read, "compiled": compiled, "sort": sorting}[
            kind
        ]
        clone, module = model.clone(), model.get_model_object(f"diffusion_model.{path}")
        forward = MethodType(lambda *args, **kwargs: change(type(module).forward(*args, **kwargs)), module)
        clone.add_object_patch(f"diffusion_model.{path}.forward", forward)
        return (clone,)


class ProbeAttentionPatch(Probe):
    """Doubles the result of attention, through the host's hook of the given kind."""

    INPUTS = {"model": MODEL, "kind": TEXT}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any, kind: str) -> tuple[Any]:
        clone = model.clone()
        if kind == "override":
            options = clone.model_options["transformer_options"]
            options["optimized_attention_override"] = lambda attention, *a, **k: 2 * attention(*a, **k)
        else:
            clone.set_model_patch(lambda attended, _: 2 * attended, kind)
        return (clone,)


class ProbeChunkedFeedForward(Probe):
    """Runs each of H3's feed-forwards in pieces, as packs do to save memory."""

    INPUTS = {"model": MODEL, "chunks": COUNT}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any, chunks: int) -> tuple[Any]:
        def forward(mlp: Any, x: torch.Tensor) -> torch.Tensor:
            return torch.cat(
                [comfy.ops.linear_input_act(mlp.fc2, mlp.fc1(c), "swiglu") for c in x.chunk(chunks)]
            )

        clone = model.clone()
        for index, block in enumerate(model.get_model_object("diffusion_model.blocks")):
            clone.add_object_patch(
                f"diffusion_model.blocks.{index}.mlp.forward", MethodType(forward, block.mlp)
            )
        return (clone,)


class ProbeFreeMemory(Probe):
    """Has the sampler batch as on a card with this much free, for a model that needs `needs_mib`."""

    INPUTS = {"free_mib": COUNT, "needs_mib": COUNT, "nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, free_mib: int, needs_mib: int, nonce: str) -> tuple[()]:
        patcher, name = _resolve("comfy.model_patcher:ModelPatcher.get_free_memory")
        _set_until_restored(patcher, name, lambda *_: free_mib << 20)
        estimate = lambda _, shape, **__: shape[0] * needs_mib << 20  # noqa: E731
        _set_until_restored(comfy.model_base.BaseModel, "memory_required", estimate)
        return ()


class ProbeCountCalls(Probe):
    """How often a function has been called since this node first saw it, and the largest tensor it gave."""

    INPUTS = {"function": TEXT, "nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, function: str, nonce: str) -> dict[str, Any]:
        owner, name = _resolve(function)
        current = getattr(owner, name)
        if not hasattr(current, "seen"):

            def counted(*args: Any, **kwargs: Any) -> Any:
                seen["calls"] += 1
                result = current(*args, **kwargs)
                if isinstance(result, torch.Tensor):
                    seen["largest"] = max(seen["largest"], result.numel())
                return result

            seen = counted.seen = {"calls": 0, "largest": 0}  # type: ignore[attr-defined]
            _set_until_restored(owner, name, counted)
        return {"ui": {key: [value] for key, value in getattr(owner, name).seen.items()}}
