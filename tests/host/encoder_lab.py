"""The encoders of blueprints/, after a converter or CLIPSave has had them. It runs in a lab (lab.py)."""

from pathlib import Path

import comfy.sd
import folder_paths
import gguf
import torch
from comfy_extras.nodes_model_merging import CLIPSave

from paged_quant import quant
from paged_quant.nodes.host.load import loading
from paged_quant.nodes.host.options import LoadOptions
from paged_quant.tests.host.blueprints import encoders
from paged_quant.tests.host.blueprints.cases import distance
from paged_quant.tests.host.blueprints.weights import in_floats, in_scaled_fp8, write

CASES = encoders.ENCODERS | {"gemma2": encoders.Encoder("lumina2", [encoders.gemma2])}


def _judge(paths, type, files):
    """The distance from stock's encoding with the original `files`, or the refusal."""
    try:
        ours = loading.load_clip(paths, type, LoadOptions())
    except quant.CheckpointError as error:
        return {"refusal": str(error)}
    kind = comfy.sd.CLIPType[type.upper()]
    stock = comfy.sd.load_text_encoder_state_dicts(list(map(in_floats, files)), clip_type=kind)
    return {"error": distance(encoders.encode(ours), encoders.encode(stock))}


def saved_and_loaded(name, keep="*"):
    """`keep` matches the files of CLIPSave's that the loader is given."""
    type, files = CASES[name].type, [tensors() for tensors in CASES[name].files]
    paths = [write(f"source-{index}", in_scaled_fp8(file)) for index, file in enumerate(files)]
    folder_paths.set_output_directory(str(Path.cwd()))
    CLIPSave().save(loading.load_clip(paths, type, LoadOptions()), "saved")
    return _judge(sorted(Path.cwd().glob("saved_" + keep)), type, files)


def in_gguf(name, tokenizer_type):
    """Under its own names, with every tensor made a float, as the converters for diffusion models do."""
    type, (tensors,) = CASES[name].type, [tensors() for tensors in CASES[name].files]
    writer = gguf.GGUFWriter("encoder.gguf", "cow")
    for key, tensor in in_floats(tensors).items():
        kind = gguf.GGMLQuantizationType[tokenizer_type if tensor.dtype == torch.uint8 else "BF16"]
        block = gguf.GGML_QUANT_SIZES[kind][0]
        values = torch.nn.functional.pad(tensor.float(), (0, -tensor.shape[-1] % block))
        writer.add_tensor(key, gguf.quantize(values.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return _judge([Path("encoder.gguf").resolve()], type, [tensors])
