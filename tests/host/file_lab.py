"""Writes small models as converters leave them, loads them, and compares with stock on the clean floats.

It runs in a lab (lab.py). ComfyUI fixes the sizes of its text encoders, so they are narrowed here, for the
stock loader and ours alike.
"""

import functools
import json
import logging
import random
import re
from pathlib import Path

import comfy.sample
import comfy.sd
import gguf
import safetensors.torch
import tokenizers
import torch
from comfy.text_encoders import gemma4, llama, qwen3vl

from paged_quant import quant
from paged_quant.harness import architectures
from paged_quant.harness.checkpoints import Parameter, random_weight
from paged_quant.harness.families import SAMPLING
from paged_quant.harness.probe_nodes import narrow_models  # noqa: F401
from paged_quant.nodes.host.load import loading
from paged_quant.nodes.host.options import LoadOptions

Q8_0, F32 = gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.F32
FOLDER = Path.cwd()
VOCABULARY = 256
# Deep enough for the layers that each type takes its conditioning from.
DEPTHS = {llama.Qwen3VL_32BConfig: 2, llama.Qwen3VL_8BConfig: 2}


def narrow(model_class):
    build = model_class.__init__

    def narrowed(self, config, *args, **kwargs):
        config.vocab_size, config.intermediate_size = VOCABULARY, 32
        config.num_attention_heads = config.num_key_value_heads = 1
        config.num_hidden_layers = DEPTHS.get(type(config), config.num_hidden_layers)
        if model_class is gemma4.Gemma4Transformer:
            config.hidden_size, config.hidden_size_per_layer_input = 64, 32
        build(self, config, *args, **kwargs)
        for table in (module for module in self.children() if isinstance(module, torch.nn.Embedding)):
            table.register_forward_pre_hook(lambda _, inputs: (inputs[0] % VOCABULARY,))

    model_class.__init__ = narrowed


narrow(llama.Llama2_)
narrow(gemma4.Gemma4Transformer)
for _sizes in qwen3vl.QWEN3VL_VISION.values():
    _sizes.update(hidden_size=64, intermediate_size=32, depth=4, deepstack_visual_indexes=[1, 2, 3])


def encoder_class(name):
    if name.startswith("qwen3vl"):
        return type("Sized", (qwen3vl.Qwen3VL,), {"model_type": name})
    return {"qwen3_4b": llama.Qwen3_4B, "gemma4": gemma4.Gemma4_E2B}[name]


@functools.lru_cache(maxsize=4)
def described(name):
    build = architectures.ARCHITECTURES.get(name)
    found = architectures.describe(build or (lambda: architectures.text_encoder(encoder_class(name), None)))
    parameters = [Parameter(key, role, tuple(shape)) for key, (role, shape) in found["tensors"].items()]
    if name.startswith("qwen3vl"):
        parameters = [parameter for parameter in parameters if parameter.role != "frequencies"]
    if name == "gemma4":
        parameters = [parameter for parameter in parameters if parameter.name.startswith("model.")]
    cpu = torch.device("cpu")
    return {parameter.name: random_weight(parameter, 0, cpu) for parameter in parameters}, found["metadata"]


def floats(name):
    tensors = dict(described(name)[0])
    if name == "qwen3vl_32b":  # ComfyUI knows it by this layer, which the narrow model does not run.
        tensors["model.layers.49.self_attn.q_proj.weight"] = torch.zeros(32, 32)
    elif name.startswith("qwen3vl"):
        tensors = {re.sub(r"^visual", "model.visual", key): tensor for key, tensor in tensors.items()}
    elif name == "gemma4":
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "kite": 5}, unk_token="?"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tensors["tokenizer_json"] = torch.tensor(list(words.to_str().encode()), dtype=torch.uint8)
    return tensors


def without(tensors, pattern):
    kept = {key: tensor for key, tensor in tensors.items() if not re.search(pattern, key)}
    assert len(kept) < len(tensors), f"nothing matches {pattern}"
    return kept


def write_safetensors(tensors, name="model.safetensors", metadata=None):
    stored = {key: tensor.clone().contiguous() for key, tensor in tensors.items()}
    (FOLDER / name).unlink(missing_ok=True)  # The last model may still have it mapped.
    safetensors.torch.save_file(stored, FOLDER / name, metadata or None)
    return FOLDER / name


def in_q8(key, tensor):
    return tensor.ndim == 2 and tensor.shape[1] % 32 == 0 and re.search(r"(blocks|blk|layers)\.\d", key)


def as_q8_holds(tensors):
    rounded = {key: tensor.float().numpy() for key, tensor in tensors.items() if in_q8(key, tensor)}
    rounded = {key: gguf.dequantize(gguf.quantize(values, Q8_0), Q8_0) for key, values in rounded.items()}
    return tensors | {key: torch.from_numpy(values) for key, values in rounded.items()}


def write_gguf(tensors, architecture="", name="model.gguf", metadata=None, quantized=in_q8):
    (FOLDER / name).unlink(missing_ok=True)
    writer = gguf.GGUFWriter(FOLDER / name, architecture)
    for key, text in (metadata or {}).items():
        writer.add_string(key, text)
    for key, tensor in tensors.items():
        if tensor.dtype == torch.int8:
            writer.add_tensor(key, tensor.numpy())
            continue
        kind = Q8_0 if quantized(key, tensor) else F32
        writer.add_tensor(key, gguf.quantize(tensor.float().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return FOLDER / name


def write_llama_cpp(tensors, architecture, name, tower_name=None):
    """With the names from the `gguf` package's own tables."""

    def renamed(part, table):
        return {
            table.get_name(key, try_suffixes=(".weight", ".bias")): tensor for key, tensor in part.items()
        }

    tensors = {key.replace("model.lm_head", "lm_head"): tensor for key, tensor in tensors.items()}
    text = {key: tensor for key, tensor in tensors.items() if "visual." not in key}
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 64)
    path = write_gguf(renamed(text, table), architecture, name, quantized=lambda *_: False)
    if tower_name:
        tower = {key.removeprefix("model."): tensors[key] for key in tensors.keys() - text.keys()}
        frames = tower.pop("visual.patch_embed.proj.weight").unbind(2)
        special = {"v.patch_embd.weight": frames[0], "v.patch_embd.weight.1": frames[1]}
        for key in [key for key in tower if "merger" in key]:
            # A DeepStack merger has the number of the block that it follows.
            own = re.sub(r"visual.deepstack_merger_list.(\d)", lambda n: f"v.deepstack.{int(n[1]) + 1}", key)
            own = re.sub(r"visual.merger.linear_fc(\d)", lambda n: f"mm.{2 * int(n[1]) - 2}", own)
            special[own.replace("visual.merger.norm", "v.post_ln").replace("linear_", "")] = tower.pop(key)
        stored = renamed(tower, gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4)) | special
        write_gguf(stored, "clip", tower_name, quantized=lambda *_: False)
    return path


def sample(model, name):
    """How far one step moves the noise."""
    generator, latents = torch.Generator().manual_seed(1), model.model.model_config.latent_format
    width = SAMPLING[name].context_dim if name in SAMPLING else 768
    extra = {"pooled_output": torch.randn(1, 768, generator=generator), "guidance": 3.5}
    prompt = [[torch.randn(1, 4, width, generator=generator), extra]]
    empty = torch.zeros(1, latents.latent_channels, *[1] * (latents.latent_dimensions - 2), 4, 4)
    noise = torch.randn(empty.shape, generator=generator)
    result = comfy.sample.sample(
        model, noise, 1, 1.0, "euler", "simple", prompt, prompt, empty, disable_pbar=True
    )
    return model.model.process_latent_in(result) - noise


def encode(clip, picture=False):
    images = (
        {"images": [torch.rand(1, 64, 64, 3, generator=torch.Generator().manual_seed(2))]} if picture else {}
    )
    return clip.encode_from_tokens_scheduled(clip.tokenize("a kite", **images))[0][0]


def stock_model(tensors, metadata=None):
    return comfy.sd.load_diffusion_model_state_dict(dict(tensors), {"dtype": torch.float32}, metadata)


def stock_clip(tensors, type):
    return comfy.sd.load_text_encoder_state_dicts([dict(tensors)], clip_type=comfy.sd.CLIPType[type.upper()])


def our_model(path):
    return loading.load_model(path, LoadOptions(matmul="exact"))


def outcome(load, use, right):
    """The distance from `right()`, or the refusal and when it came. Any other exception is a failure."""
    stage, warnings = "load", []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("paged_quant").addHandler(handler)
    try:
        loaded = load()
        stage = "use"
        value = use(loaded)
    except quant.CheckpointError as error:
        return {
            "refusal": str(error),
            "stage": stage,
            "unsupported": isinstance(error, quant.UnsupportedFile),
        }
    finally:
        logging.getLogger("paged_quant").removeHandler(handler)
    expected = right().float()
    return {"error": float((value.float() - expected).norm() / expected.norm()), "warnings": warnings}


def all_weights(model):
    tensors = sorted(model.model.diffusion_model.state_dict().items())
    return torch.cat([tensor.float().flatten() for _, tensor in tensors])


def judge_model(name, path, clean):
    """Models that need sound to sample are compared by their weights."""
    use = all_weights if name in ("ltx_tiny", "h3_tiny") else functools.partial(sample, name=name)
    return outcome(lambda: our_model(path), use, lambda: use(stock_model(clean, described(name)[1])))


def judge_clip(paths, type, clean, picture=False):
    return outcome(
        lambda: loading.load_clip(paths, type, LoadOptions()),
        lambda clip: encode(clip, picture),
        lambda: encode(stock_clip(clean, type), picture),
    )


# The cases

SHAPES = {
    "dropped": lambda tensor: tensor.squeeze() if tensor.numel() > 1 else tensor,
    "folded": lambda tensor: tensor.flatten(0, 1) if tensor.ndim == 5 else tensor,
    "added": lambda tensor: tensor[(None,) * (4 - tensor.ndim)] if tensor.ndim < 5 else tensor.flatten(0, 1),
}


def reshaped_gguf(name, change):
    clean = as_q8_holds(floats(name))
    stored = {key: SHAPES[change](tensor) for key, tensor in clean.items()}
    path = write_gguf(stored, metadata=described(name)[1], quantized=lambda key, _: in_q8(key, clean[key]))
    return judge_model(name, path, clean)


def packed_model(name, format):
    """The tensors of a quantized file, and the floats that they stand for."""
    stored, clean = floats(name), floats(name)
    for key in [key for key, tensor in clean.items() if quant.should_quantize(key, tensor.shape, format)]:
        weight = quant.quantize(clean[key], format)
        stored |= weight.state_dict(key.removesuffix("weight"))
        clean[key] = weight.dequantize(torch.float32)
    return stored, clean


def scaled_fp8_in_gguf(name, blocks):
    stored, clean = packed_model(name, "float8_e4m3fn")
    stored = {key: tensor.reshape(tensor.shape or 1) for key, tensor in stored.items()}
    return judge_model(name, write_gguf(stored, quantized=in_q8 if blocks else lambda *_: False), clean)


def q8_cr(name):
    stored, clean = packed_model(name, "int8_convrot")
    fields = {}
    for key in [key for key in stored if key.endswith(".comfy_quant")]:
        marker = json.loads(bytes(stored.pop(key).tolist())) | {"weight_rotated": True}
        fields[f"comfy.gguf.quant.{key.removesuffix('comfy_quant')}weight"] = json.dumps(marker)
    return judge_model(name, write_gguf(stored, metadata=fields, quantized=lambda *_: False), clean)


def good_model(name, format):
    stored, clean = packed_model(name, format)
    return judge_model(name, write_safetensors(stored, metadata=described(name)[1]), clean)


def model_without(name, pattern):
    path = write_safetensors(without(floats(name), pattern), metadata=described(name)[1])
    return judge_model(name, path, floats(name))


def ltx_without_its_header():
    return judge_model("ltx_tiny", write_gguf(floats("ltx_tiny")), floats("ltx_tiny"))


def sharded_model(name):
    stored, clean = packed_model(name, "int8_convrot")
    keys = sorted(stored)  # Dealt in turn, so that a layer's scale and its weight part.
    paths = [
        write_safetensors(
            {key: stored[key] for key in keys[part::3]}, f"m-0000{part + 1}-of-00003.safetensors"
        )
        for part in range(3)
    ]
    return judge_model(name, paths[1], clean)


def mutations(name, container, rounds):
    """One tensor removed, renamed, reshaped or added in each round."""
    stored, clean = packed_model(name, "int8_convrot") if container == "safetensors" else (floats(name),) * 2
    if container == "gguf":
        stored = clean = as_q8_holds({key: SHAPES["folded"](tensor) for key, tensor in clean.items()})
        clean = {key: tensor.view(described(name)[0][key].shape) for key, tensor in stored.items()}
    write = write_gguf if container == "gguf" else write_safetensors
    right, rng, results = sample(stock_model(clean), name), random.Random(name + container), []
    for _ in range(rounds):
        tensors, key = dict(stored), rng.choice(sorted(stored))
        action, tensor = rng.choice(["remove", "rename", "reshape", "add"]), tensors.pop(key)
        if action == "rename":
            tensors[rng.choice([key + "2", "old." + key])] = tensor
        elif action == "reshape":
            shapes = [
                (-1,),
                (*tensor.shape[:3], -1),
                (1, *tensor.shape[:-3], -1),
                (-1, 2 - tensor.numel() % 2),
            ]
            tensors[key] = tensor.reshape(rng.choice(shapes))
        elif action == "add":
            tensors[key] = tensor
            key = key.rpartition(".")[0] + rng.choice([".extra", ".scale_shift", ".zero_point", ".up.weight"])
            tensors[key.lstrip(".")] = torch.full((4,), 2.0)
        options = {"quantized": lambda key, tensor: in_q8(key, tensor) and stored.get(key) is tensor}
        path = write(tensors, **options) if container == "gguf" else write(tensors)
        found = outcome(lambda path=path: our_model(path), lambda model: sample(model, name), lambda: right)
        results.append({"action": action, "key": key.lstrip("."), **found})
    return results


def qwen3_vl(size, type, tower, picture):
    """`tower` is "beside", "given" or "absent"."""
    clean = floats(f"qwen3vl_{size}")
    names = {"beside": "mmproj-Qwen3-VL-F16.gguf", "given": "tower.gguf", "absent": None}
    path = write_llama_cpp(clean, "qwen3vl", "Qwen3-VL-UD-Q4_K_XL.gguf", names[tower])
    return judge_clip([FOLDER / "tower.gguf", path] if tower == "given" else [path], type, clean, picture)


def own_names_and_a_tower():
    clean = floats("qwen3vl_32b")
    write_llama_cpp(clean, "qwen3vl", "unused.gguf", "tower.gguf")
    path = write_gguf(without(clean, r"visual\."), quantized=lambda *_: False)
    return judge_clip([path, FOLDER / "tower.gguf"], "minimax", clean, picture=True)


def declared_encoder(name, architecture, type):
    tensors = {key: tensor for key, tensor in floats(name).items() if "visual." not in key}
    path = write_llama_cpp(tensors, architecture, "encoder.gguf")
    return judge_clip([path], type, tensors)


def encoder_without(name, type, pattern):
    return judge_clip([write_safetensors(without(floats(name), pattern))], type, floats(name))


def model_as_encoder(name):
    return judge_clip([write_safetensors(floats(name))], "flux", None)
