"""Miniatures with massive channels, in each format that `auto` rewrites. It runs in a lab (lab.py)."""

import contextlib
import json
from dataclasses import replace
from unittest import mock

import comfy.sd
import gguf
import torch

from paged_quant import quant
from paged_quant.harness.checkpoints import seeded_normal
from paged_quant.harness.makers import quantizers
from paged_quant.nodes.host.load import loading
from paged_quant.nodes.host.options import LoadOptions
from paged_quant.quant.kernels import card
from paged_quant.tests.host import file_lab

CHANNELS = [3, 200]


def _flux(tensors, gain):
    """The modulation's shift before the feed-forward."""
    for block in ("double_blocks.0.", "double_blocks.1."):
        for part in ("weight", "bias"):
            tensors[f"{block}img_mod.lin.{part}"][[start + c for start in (768, 1024) for c in CHANNELS]] = 0
        tensors[f"{block}img_mod.lin.bias"][[768 + c for c in CHANNELS]] = gain
        tensors[f"{block}img_mod.lin.bias"][[1024 + c for c in CHANNELS]] = -1
        tensors[f"{block}img_mod.lin.bias"][1280:] += 1
        yield f"{block}img_mlp.0"


def _z_image(tensors, gain):
    """The gain of a norm that two siblings read."""
    for block in ("layers.0.", "layers.1."):
        tensors[f"{block}ffn_norm1.weight"][CHANNELS] *= gain
        yield from (f"{block}feed_forward.w1", f"{block}feed_forward.w3")


def _qwen_image(tensors, gain):
    """Hidden units of the feed-forward."""
    for block in ("transformer_blocks.0.", "transformer_blocks.1."):
        for part in ("weight", "bias"):
            tensors[f"{block}img_mlp.net.0.proj.{part}"][CHANNELS] *= gain
        yield f"{block}img_mlp.net.2"


PLANTERS = {"flux_tiny": _flux, "z_image_tiny": _z_image, "qwen_image_tiny": _qwen_image}


def planted(name, gain):
    """The floats, and the layers with two input channels `gain` times the rest and weights to match."""
    tensors = {key: tensor.clone() for key, tensor in file_lab.floats(name).items()}
    layers = list(PLANTERS[name](tensors, gain))
    for layer in layers:
        tensors[f"{layer}.weight"][:, CHANNELS] /= gain
    return tensors, layers


def _packed(tensors, format):
    make = quantizers()[format]
    chosen = (
        key for key, tensor in tensors.items() if quant.should_quantize(key, tensor.shape, "int8_convrot")
    )
    return {key: make(tensors[key].float()) for key in chosen if tensors[key].shape[0] % 128 == 0}


def _write(tensors, packed, marked=()):
    if not next(iter(packed.values())).format.startswith("gguf"):
        stored = dict(tensors)
        for key, weight in packed.items():
            layer = key.removesuffix("weight")
            stored |= weight.state_dict(layer)
            if not weight.is_plain:  # We would mark every layer in e5m2 for full precision.
                marker = json.loads(bytes(stored[layer + "comfy_quant"].tolist()))
                marker["full_precision_matrix_mult"] = layer[:-1] in marked
                stored[layer + "comfy_quant"] = torch.tensor(list(json.dumps(marker).encode())).byte()
        return file_lab.write_safetensors(stored)
    path = file_lab.FOLDER / "model.gguf"
    path.unlink(missing_ok=True)
    writer = gguf.GGUFWriter(path, "")
    for key, tensor in tensors.items():
        if weight := packed.get(key):
            kind = gguf.GGMLQuantizationType[weight.format.removeprefix("gguf_").upper()]
            writer.add_tensor(key, weight.tensors["weight"].numpy(), raw_dtype=kind)
        else:
            writer.add_tensor(key, tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextlib.contextmanager
def _as_an_rtx_30():
    describe = card._describe
    with mock.patch.object(card, "_describe", lambda *given: replace(describe(*given), generation=86)):
        yield


def _lokr(tensors, layers, size):
    lokr = {}
    for layer in layers:
        rows, columns = tensors[f"{layer}.weight"].shape
        for part, shape in (("w1", (4, 4)), ("w2", (rows // 4, columns // 4))):
            lokr[f"diffusion_model.{layer}.lokr_{part}"] = (
                seeded_normal(part, shape, 0, torch.device("cpu")) * size
            )
    return lokr


def errors(name, format, gain, merged=False, marked=False):
    """Ours and stock's against the floats. On that card, stock multiplies the decoded weights."""
    tensors, layers = planted(name, gain)
    packed = _packed(tensors, format)
    assert {f"{layer}.weight" for layer in layers} <= packed.keys()
    decoded = {key: weight.dequantize(torch.float32) for key, weight in packed.items()}

    def use(model):
        if merged:
            model = comfy.sd.load_lora_for_models(model, None, _lokr(tensors, layers, 1e-3), 1.0, 0)[0]
        return file_lab.sample(model, name).float()

    right, stocks = (use(file_lab.stock_model(each)) for each in (tensors, tensors | decoded))
    with _as_an_rtx_30():
        model = loading.load_model(_write(tensors, packed, layers if marked else ()), LoadOptions())
        ours = use(model)
    kernels = {row["name"].removeprefix("diffusion_model."): row for row in model.paged.layers()}
    return {
        "ours": float((ours - right).norm() / right.norm()),
        "stock": float((stocks - right).norm() / right.norm()),
        "layers": [kernels[layer] for layer in layers],
        "rewrites": model.paged.stats()["rewrites"],
    }


def verdicts_of_two_runs(name):
    """How many layers each sampling run has checked."""
    tensors = file_lab.floats(name)
    with _as_an_rtx_30():
        model = loading.load_model(_write(tensors, _packed(tensors, "float8_e4m3fn")), LoadOptions())
        runs = []
        for _ in range(2):
            file_lab.sample(model, name)
            runs.append(dict(model.paged.rewrites.verdicts))
    return [len(runs[0]), sum(runs[0][guard] is not verdict for guard, verdict in runs[1].items())]
