"""Files that we write, read by ComfyUI's own quantized Linear."""

import subprocess
import sys

import pytest
import torch

from paged_quant import quant

# In a process of its own: importing ComfyUI replaces comfy-kitchen's layouts for the whole process.
STOCK = """
import sys
import comfy.cli_args
comfy.cli_args.args.cpu = True
import comfy.ops, comfy.utils, safetensors.torch, torch

tensors, weights = comfy.utils.load_torch_file(sys.argv[1]), {}
for name in {key.rpartition(".")[0] for key in tensors}:
    layer = comfy.ops.mixed_precision_ops({}, torch.float32).Linear(256, 80, bias=False, device="cpu")
    own = {key.rpartition(".")[2]: tensors[key] for key in tensors if key.startswith(name + ".")}
    layer.load_state_dict(own)
    weights[name + ".weight"] = layer.weight.dequantize().contiguous()
safetensors.torch.save_file(weights, sys.argv[2])
"""


@pytest.mark.comfy
def test_stock_decodes_what_we_write_to_the_same_values(packed, trained, comfy_path, tmp_path):
    formats = [*quant.WRITABLE_FORMATS, "convrot_w4a4", "asym_w4a8_int8", "w6a8_int8", "gguf_q4_0"]
    entries = {f"{format}.weight": packed(format, (80, 256)) for format in formats}
    entries["our_w4a8.weight"] = quant.quantize(trained(80, 256), "asym_w4a8_int8")
    if "convrot_w4a4" not in (comfy_path / "comfy" / "quant_ops.py").read_text(encoding="utf-8"):
        pytest.skip("this ComfyUI is older than the integer formats")
    ours, theirs = tmp_path / "ours.safetensors", tmp_path / "theirs.safetensors"
    quant.save_quantized({**entries, "blocks.0.proj.weight": trained(80, 256)}, ours, "int8_convrot")
    subprocess.run([sys.executable, "-B", "-c", STOCK, ours, theirs], cwd=comfy_path, check=True)

    written, decoded = quant.open_checkpoint(ours).entries, quant.open_checkpoint(theirs).entries
    assert decoded.keys() == written.keys()
    for key, entry in written.items():
        value = entry.dequantize(torch.float32) if isinstance(entry, quant.PackedWeight) else entry.float()
        torch.testing.assert_close(decoded[key], value, rtol=0, atol=2e-6 * float(value.abs().max()), msg=key)
