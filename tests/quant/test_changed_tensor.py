"""A search over files with one changed tensor."""

import random

import pytest
import torch

from paged_quant import quant
from paged_quant.quant.packed import as_floats
from paged_quant.tests.quant.support import values


def changed(tensors, key, action, rng):
    tensors, tensor = dict(tensors), tensors[key]
    if action == "add":
        suffix = rng.choice(["weight_scale_3", "zero_point", "weight_g_idx", "scale", "scale_weight", "note"])
        return tensors | {f"a.{suffix}": torch.full((3,), 2.0)}, suffix.replace(
            "scale_weight", "weight_scale"
        )
    del tensors[key]
    if action == "rename":
        tensors[rng.choice([key + "s", key.replace("a.", "c.")])] = tensor
    elif action == "reshape":
        shapes = [(-1,), (1, *tensor.shape), (*tensor.shape, 1), tensor.shape[::-1]]
        tensors[key] = tensor.reshape(rng.choice(shapes))
    return tensors, "marker" if key.endswith("comfy_quant") else key.removeprefix("a.")


@pytest.mark.parametrize("container", ["safetensors", "shards", "gguf"])
def test_one_changed_tensor_gives_the_clean_values_or_is_named(
    packed, trained, write, write_gguf, any_format, container
):
    """The shape of a weight is for the model to judge, so here only its values must be the clean ones."""
    shape, rng = (96, 256), random.Random(any_format + container)
    is_blocks = any_format.startswith("gguf_") and container == "gguf"
    if is_blocks and not has_gguf_type(any_format.removeprefix("gguf_").upper()):
        pytest.skip("this gguf package is older than the type")
    weights = {name: packed(any_format, shape, seed) for seed, name in enumerate(("a.", "b."))}
    # A correction is optional and leaves no trace, so its loss is the one change that cannot be seen.
    weights = {
        name: weight.with_tensors({k: v for k, v in weight.tensors.items() if k != "weight_correction"})
        for name, weight in weights.items()
    }
    if is_blocks:
        clean = {name + "weight": weight.tensors["weight"] for name, weight in weights.items()}
    else:
        clean = {
            key: part for name, weight in weights.items() for key, part in weight.state_dict(name).items()
        }

    def save(tensors):
        if container == "safetensors":
            return write(tensors)
        if container == "shards":
            keys, stem = sorted(tensors), rng.randrange(10**9)
            names = [f"{stem}-0000{part}-of-00002.safetensors" for part in (1, 2)]
            return [write({k: tensors[k] for k in keys[n::2]}, name=names[n]) for n in (0, 1)][-1]
        kind = any_format.removeprefix("gguf_").upper()
        return write_gguf(
            {key: as_ggml(key, tensor, kind if is_blocks else None) for key, tensor in tensors.items()}
        )

    assert torch.equal(values(save(clean))["a.weight"], as_floats(weights["a."]))
    own = [key for key in clean if key.startswith("a.")]
    for action in ("add",) * 3 if is_blocks else ("remove", "rename", "reshape", "add"):
        for key in own:
            tensors, cause = changed(clean, key, action, rng)
            try:
                found = values(save(tensors))
            except quant.CheckpointError as error:
                assert error.layer in ("a", "c") and "download" not in str(error).lower(), (
                    action,
                    key,
                    error,
                )
                assert cause in error.problem or (action, key) == ("reshape", "a.weight"), (
                    action,
                    key,
                    error,
                )
            else:
                is_reshaped_weight = (action, key) == ("reshape", "a.weight")
                if is_reshaped_weight and found["a.weight"].squeeze().shape != shape:
                    continue
                assert torch.equal(found["a.weight"].flatten(), as_floats(weights["a."]).flatten()), (
                    action,
                    key,
                )


def has_gguf_type(kind):
    return kind in pytest.importorskip("gguf").GGMLQuantizationType.__members__


def as_ggml(key, tensor, kind):
    """GGUF has no scalars, and of the one-byte types only int8. Its converters widen an fp8 weight."""
    if kind and tensor.dtype == torch.uint8:
        return tensor, kind
    is_widened = tensor.is_floating_point() and key.endswith(".weight")
    is_bytes = tensor.element_size() == 1 and not is_widened
    return (tensor.view(torch.int8) if is_bytes else tensor.float()).reshape(tensor.shape or 1)
