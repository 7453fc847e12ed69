"""Which of a model's modules are its blocks. It goes by how they are put together, and knows no model."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ....runtime.fusing.placeholder import Placeholder
from ..layers import Paged

REPLACED = "another pack has replaced or skipped it"
#: The name of a model that is itself a block.
WHOLE = "the UNet"
_FEWEST_CONVOLUTIONS = 4
_OF_TORCH = Tensor, Placeholder
_LISTS = nn.ModuleList | nn.Sequential | nn.ModuleDict


def layers_in(module: nn.Module) -> dict[str, Any]:
    """Its paged linear layers, by their paths."""
    parts = module.named_modules()
    return {
        path: part.layer
        for path, part in parts
        if isinstance(part, Paged) and part.role == "linear" and part.layer
    }


def blocks_in(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The innermost members of lists that have layers and a norm, and any other part with both of its own."""
    for name, child in module.named_children():
        own = f"{path}{name}"
        inner = list(blocks_in(child, f"{own}."))
        is_repeated = isinstance(module, _LISTS) and not any(_is_member(each) for each, _ in inner)
        parts = child.modules() if is_repeated else () if inner else child.children()
        if (
            not isinstance(child, _LISTS)
            and any(map(_is_a_norm, parts))
            and len(layers_in(child)) > is_repeated
        ):
            yield own, child
        else:
            yield from inner


def is_convolutional(module: nn.Module) -> bool:
    """Whether it passes pictures from one paged convolution to the next, and does not just embed some."""
    own = (part for part in module.modules() if isinstance(part, nn.Conv2d | nn.Conv3d))
    return (
        sum(isinstance(part, Paged) and part.kernel_size[-1] > part.stride[-1] for part in own)
        >= _FEWEST_CONVOLUTIONS
    )


def is_a_unet(model: nn.Module) -> bool:
    return any(isinstance(part, nn.GroupNorm) for part in model.modules()) and is_convolutional(model)


def blocks_of_a_vae(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """A convolutional half is one block, so that nothing but its plan holds its frames."""
    for name, half in model.named_children():
        yield from [(name, half)] if is_convolutional(half) else blocks_in(half, f"{name}.")


def blocks_of_a_diffusion_model(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """A UNet is a block too, around those of its transformers."""
    yield from [(WHOLE, model)] if is_a_unet(model) else ()
    yield from blocks_in(model)


def block_at(root: nn.Module, path: str) -> nn.Module | str:
    """What is there now, since a node may put in a module of its own. Or why it cannot be recorded."""
    module: Any = root
    for name in () if path == WHOLE else path.split("."):
        if _is_compiled(module):
            break
        if (module := module._modules.get(name)) is None:
            return REPLACED
    return "it is compiled by torch.compile" if _is_compiled(module) else module


@functools.cache
def entries_of(kind: type) -> tuple[str, ...]:
    """The methods that a model runs a block by. Some call a second forward directly."""
    others = (name for name in dir(kind) if name.startswith("forward_") and callable(getattr(kind, name)))
    return "_call_impl", *others


def with_usual_strides(call: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Outside the recording, code may count on the strides that torch's own convolutions give."""
    result = call(*args, **kwargs)
    if type(result) is list:
        return [each.contiguous() if type(each) in _OF_TORCH else each for each in result]
    return result.contiguous() if type(result) in _OF_TORCH else result


def _is_compiled(module: nn.Module) -> bool:
    state = vars(module)
    return bool(
        state.get("_compiled_call_impl") or hasattr(state.get("forward"), "_torchdynamo_orig_callable")
    )


def _is_member(path: str) -> bool:
    return path.rpartition(".")[2].isdigit()


def _is_a_norm(module: nn.Module) -> bool:
    """Models have classes of their own for these. Those of groups and batches go with convolutions."""
    return "Norm" in type(module).__name__ and not isinstance(module, nn.GroupNorm | nn.BatchNorm2d)
