"""Narrows ComfyUI's classes, and fills them with random weights that every file below can hold exactly."""

import functools
import inspect
import json
import math
from pathlib import Path

import safetensors.torch
import torch

from paged_quant.harness.architectures import role_of
from paged_quant.harness.checkpoints import Parameter, random_weight, seeded_normal

CPU = torch.device("cpu")
# A power of two, so that a decoded weight is a float of 16 bits and one run of stock serves every file.
_SCALE = 2.0**-6


def narrow(cls, **sizes):
    """ComfyUI fixes these sizes in its code. From here on they hold for its loader and ours alike."""
    build = cls.__init__
    names = list(inspect.signature(build).parameters)

    @functools.wraps(build)
    def narrowed(*args, **kwargs):
        build(**dict(zip(names, args, strict=False)) | kwargs | sizes)

    cls.__init__ = narrowed


def normal(*shape):
    return seeded_normal("input", shape, 0, CPU)


def as_bytes(data):
    return torch.tensor(list(data), dtype=torch.uint8)


def prefixed(prefix, tensors):
    return {prefix + key: tensor for key, tensor in tensors.items()}


def random_tensors(build):
    """The state dict of `build()`. Its linear layers come in fp8, to be divided by the scale."""
    torch.use_deterministic_algorithms(True)  # Bare memory is then NaN, unlike a buffer that is computed.
    try:
        model = build()
    finally:
        torch.use_deterministic_algorithms(False)
    tensors = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        path, _, leaf = key.rpartition(".")
        module = model.get_submodule(path)
        if leaf in module._buffers and not tensor.isnan().any():
            tensors[key] = tensor
            continue
        role = "norm" if leaf == "running_var" else role_of(module, leaf, tensor)
        tensors[key] = random_weight(Parameter(key, role, tuple(tensor.shape)), 0, CPU)
        if leaf == "weight" and isinstance(module, torch.nn.Linear):
            tensors[key] = (tensors[key] / _SCALE).to(torch.float8_e4m3fn)
    return tensors


def _is_linear(tensor):
    return tensor.dtype == torch.float8_e4m3fn


def in_floats(tensors, dtype=torch.bfloat16):
    floats = {key: tensor.to(dtype) for key, tensor in tensors.items() if tensor.dtype == torch.bfloat16}
    linears = {key: tensor.to(dtype) * _SCALE for key, tensor in tensors.items() if _is_linear(tensor)}
    return tensors | floats | linears


def in_scaled_fp8(tensors):
    """Every linear layer, which is more than a converter would dare."""
    stored, marker = dict(tensors), as_bytes(json.dumps({"format": "float8_e4m3fn"}).encode())
    for layer in [key.removesuffix("weight") for key, tensor in tensors.items() if _is_linear(tensor)]:
        stored |= {layer + "weight_scale": torch.tensor(_SCALE), layer + "comfy_quant": marker}
    return stored


def lora_for(model):
    """Changes every linear layer of a diffusion model by a quarter."""
    lora = {}
    for path, module in model.diffusion_model.named_modules(prefix="diffusion_model"):
        if isinstance(module, torch.nn.Linear):
            rows, columns = module.weight.shape
            lora[f"{path}.lora_up.weight"] = seeded_normal(path, (rows, 4), 1, CPU) / 8
            lora[f"{path}.lora_down.weight"] = seeded_normal(path, (4, columns), 2, CPU) / math.sqrt(columns)
    return lora


def write(name, tensors, metadata=None):
    path = Path(f"{name}.safetensors").resolve()
    stored = {key: tensor.detach().contiguous().clone() for key, tensor in tensors.items()}
    safetensors.torch.save_file(stored, path, metadata)
    return path
