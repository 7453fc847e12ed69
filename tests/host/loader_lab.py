"""Our loaders beside stock's, under the command line's flags and on CLIPs that lack their last layer.

It runs in a lab (lab.py), with the files of file_lab.py.
"""

import contextlib
import functools
import json
from unittest import mock

import comfy.sd
import torch
from comfy.cli_args import args

from paged_quant.harness import architectures
from paged_quant.harness.checkpoints import Parameter, random_weight
from paged_quant.nodes.host.load import loading
from paged_quant.nodes.host.options import LoadOptions
from paged_quant.nodes.titles import noted_part
from paged_quant.quant.files.mapped import FileView
from paged_quant.tests.host import file_lab
from paged_quant.tests.host.file_lab import floats, outcome, sample, without, write_safetensors

EXACT = LoadOptions(matmul="exact")


@contextlib.contextmanager
def started_with(flag):
    """ComfyUI reads these flags at each load."""
    assert getattr(args, flag) is False
    setattr(args, flag, True)
    try:
        yield
    finally:
        setattr(args, flag, False)


def types_of(patcher):
    model = patcher.model
    return {"stored": str(model.get_dtype()), "cast to": str(model.manual_cast_dtype)}


def model_under(flag, name, format, prefix=""):
    stored = floats(name) if format == "bfloat16" else file_lab.packed_model(name, format)[0]
    stored = {prefix + key: tensor for key, tensor in stored.items()}
    path = write_safetensors(stored, metadata=file_lab.described(name)[1])
    with started_with(flag):
        if prefix:
            stock = comfy.sd.load_checkpoint_guess_config(str(path))[0]
            ours = loading.load_checkpoint(path, EXACT)[0]
        else:
            stock, ours = comfy.sd.load_diffusion_model(str(path)), loading.load_model(path, EXACT)
    layer = next(key for key, tensor in floats(name).items() if "blocks.0" in key and tensor.ndim == 2)
    found = [
        types_of(each) | {"shown": str(each.get_model_object("diffusion_model." + layer).dtype)}
        for each in (ours, stock)
    ]
    use = (
        (lambda _: torch.ones(1)) if name == "h3_tiny" else functools.partial(sample, name=name)
    )  # It needs sound.
    return {"ours": found[0], "stock": found[1], **outcome(lambda: ours, use, lambda: use(stock))}


def converted_under(flag, name):
    """The compute types of a float file that is cast or quantized as it loads, and stock's for its fp8."""
    path = write_safetensors(floats(name))
    with started_with(flag):
        models = [
            comfy.sd.load_diffusion_model(str(path), {"dtype": torch.float8_e4m3fn}),
            loading.load_model(path, EXACT, in_fp8=True),
            loading.load_model(path, LoadOptions(quantize="int8_convrot")),
        ]
        reload, arguments = models[1].cached_patcher_init
        models.append(reload(*arguments))
    return [types_of(model)["cast to"] for model in models]


def part_of_a_reloaded(name):
    reload, arguments = loading.load_model(write_safetensors(floats(name)), EXACT).cached_patcher_init
    return noted_part(reload(*arguments).paged)


def encoder_under(flag, name, type):
    path, kind = (
        write_safetensors(file_lab.packed_model(name, "float8_e4m3fn")[0]),
        comfy.sd.CLIPType[type.upper()],
    )
    if name == "clip_l":  # Stock ignores a CLIP's scales.
        path = write_safetensors(floats(name))
    right = file_lab.encode(comfy.sd.load_clip([str(path)], clip_type=kind))
    with started_with(flag):
        loaders = {
            "ours": lambda: loading.load_clip([path], type, LoadOptions()),
            "stock": lambda: comfy.sd.load_clip([str(path)], clip_type=kind),
        }
        return {
            side: outcome(load, file_lab.encode, lambda: right)["error"] for side, load in loaders.items()
        }


CLIP_CONFIGS = {
    "h": "text_encoders/sd2_clip_config.json",
    "g": "clip_config_bigg.json",
    "l": "sd1_clip_config.json",
}
WIDTH = 64


def _narrowed(build):
    def narrowed(self, config, *rest):
        build(
            self,
            {**config, "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 1},
            *rest,
        )

    return narrowed


@contextlib.contextmanager
def narrow_clips():
    """ComfyUI fixes their sizes, and CLIP-G alone would take gigabytes."""
    model = comfy.clip_model.CLIPTextModel
    build, model.__init__ = model.__init__, _narrowed(model.__init__)
    try:
        yield
    finally:
        model.__init__ = build


def clip_tensors(size):
    config = json.loads((architectures.COMFY / CLIP_CONFIGS[size]).read_text())
    found = architectures.describe(
        lambda: comfy.clip_model.CLIPTextModel(config, *architectures.BUILD.values())
    )
    parameters = [Parameter(key, role, tuple(shape)) for key, (role, shape) in found["tensors"].items()]
    return {parameter.name: random_weight(parameter, 0, torch.device("cpu")) for parameter in parameters}


def clip_without(sizes, type, pattern, last_layer, with_lora):
    """The first of the files lacks `pattern`. The right result is stock's on the whole files."""

    def use(clip):
        if with_lora:  # A LoRA has every layer, the absent one too.
            names = [f"lora_te_text_model_encoder_layers_{layer}_mlp_fc1" for layer in range(12)]
            part = torch.eye(WIDTH) / 2
            lora = {f"{name}.lora_{side}.weight": part for name in names for side in ("up", "down")}
            clip = comfy.sd.load_lora_for_models(None, clip, lora, 0.0, 1.0)[1]
        clip.clip_layer(last_layer)
        ((text, extra),) = clip.encode_from_tokens_scheduled(clip.tokenize("a (kite:1.2)"))
        assert extra["pooled_output"].isfinite().all()
        # SD 1 and SD 2 have one encoder, and no use for its pooled output.
        return torch.cat([text.flatten(), *([extra["pooled_output"].flatten()] if len(sizes) > 1 else [])])

    with narrow_clips():
        whole = [clip_tensors(size) for size in sizes]
        files = [without(whole[0], pattern), *whole[1:]]
        paths = [
            write_safetensors(file, f"{size}.safetensors") for size, file in zip(sizes, files, strict=True)
        ]
        kind = comfy.sd.CLIPType[type.upper()]
        return outcome(
            lambda: loading.load_clip(paths, type, LoadOptions()),
            use,
            lambda: use(comfy.sd.load_text_encoder_state_dicts(whole, clip_type=kind)),
        )


def reads_part(prefix):
    """Whether the checkpoint loader reads a matrix that lies under `prefix`, beside LTX's diffusion model."""
    stored = {"model.diffusion_model." + key: tensor for key, tensor in floats("ltx_tiny").items()}
    stored[prefix + "layer.weight"] = torch.ones(37, 41)
    path = write_safetensors(stored, metadata=file_lab.described("ltx_tiny")[1])
    with mock.patch.object(FileView, "read", autospec=True, side_effect=FileView.read) as read:
        loading.load_checkpoint(path, EXACT)
    return any(call.args[0].shape == (37, 41) for call in read.call_args_list)
