"""What shows which program quantized a file: its keys, its header, or the configuration beside it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import USE_ANOTHER, CheckpointError, UnsupportedFile
from ..packed import Entry
from .bounded_json import parse_json
from .mapped import MappedFile

CONFIG_KEY = "quantization_config"
_SIDECAR_BYTES = 1 << 20

_BY_KEY = {
    r"\.weight\.(absmax|quant_map|quant_state)|\.SCB$": "bitsandbytes (NF4, FP4 or LLM.int8)",
    r"\.qweight$": "GPTQ, AWQ or Nunchaku (SVDQuant)",
    r"\.weight_packed$": "compressed-tensors' packed (W4A16, NVFP4)",
    r"\.weight\._(data|scale|shift)": "optimum-quanto",
    r"(^|\.)_weight_\w+$": "torchao",
    r"\.W_q$": "HQQ",
    r"\.trellis$": "ExLlama",
    r"_proj_(blocks|scales)$": "transformers' MXFP4",
}
# Beside a weight. On their own, these are ordinary names for a model's parameters.
_BY_NEIGHBOUR = {**dict.fromkeys(("scale", "zero_point", "svd_up", "svd_down"), "SDNQ"), "scales": "MLX"}


def refuse_other_makers(file: MappedFile, tensors: Mapping[str, Entry]) -> None:
    for pattern, maker in _BY_KEY.items():
        for key in filter(re.compile(pattern).search, tensors):
            raise UnsupportedFile(file.path, f"{maker} weights are not supported", USE_ANOTHER, key)
    for key in tensors:
        layer, _, suffix = key.rpartition(".")
        weight = tensors.get(layer + ".weight")
        if suffix not in _BY_NEIGHBOUR or not isinstance(weight, Tensor):
            continue
        if weight.ndim > 1 or not weight.is_floating_point():
            problem = f"its {suffix} is laid out as {_BY_NEIGHBOUR[suffix]} does it, which is not supported"
            raise UnsupportedFile(file.path, problem, USE_ANOTHER, layer)


def is_compressed_tensors(file: MappedFile, metadata: Mapping[str, str]) -> bool:
    """Its files have no markers: the scheme is in the config.json that is published with them."""
    sidecar = _json(_start_of(file.path.with_name("config.json")))
    header = _json(metadata.get(CONFIG_KEY, "").encode(errors="replace"))
    for config in (header, sidecar.get(CONFIG_KEY), sidecar.get("compression_config")):
        if isinstance(config, dict) and config.get("quant_method") == "compressed-tensors":
            if config.get("transform_config"):
                problem = "its compressed-tensors configuration has transforms, which are not supported"
                raise UnsupportedFile(file.path, problem, USE_ANOTHER)
            return True
    return False


def sidecar_mentions(file: MappedFile, name: str, text: bytes) -> bool:
    return text in _start_of(file.path.with_name(name))


def _start_of(path: Path) -> bytes:
    if not path.is_file():
        return b""
    try:
        with path.open("rb") as stream:
            return stream.read(_SIDECAR_BYTES)
    except OSError as error:
        problem = f"it may say how the model beside it was quantized, and cannot be read ({error.strerror})"
        raise CheckpointError(path, problem, "Check its permissions and its disk.") from error


def _json(raw: bytes) -> dict[str, Any]:
    try:
        value = parse_json(raw)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
