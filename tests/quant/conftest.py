"""Small weights in every format, and files that hold them."""

import itertools
import json

import pytest
import torch

from paged_quant import quant


def _random_bytes(generator, *shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8, generator=generator)


def _trained(*shape, seed=0):
    """Like a trained weight, and unlike plain noise, it has rows and columns of different sizes."""
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randn(*shape[:-1], 1, generator=generator).mul(0.3).exp()
    columns = torch.randn(shape[-1], generator=generator).mul(0.3).exp()
    return torch.randn(shape, generator=generator) * rows * columns * 0.02


def _packed(format, shape=(48, 256), seed=0):
    """Quantized where the format can be written, and random codes where it is only read."""
    layout = quant.get_layout_class(format)
    generator = torch.Generator().manual_seed(seed)
    *rows, columns = shape
    row_scales = torch.rand(rows, generator=generator) * 1e-3 + 1e-4
    if format.startswith("gguf_"):
        blocks = _random_bytes(generator, *rows, columns // layout.block_values * layout.block_bytes)
        blocks[..., 1::2] &= 0xBF  # Every aligned pair of bytes is then a finite fp16.
        if format in ("gguf_mxfp4", "gguf_iq1_m"):
            blocks &= 0x7B  # These keep their factors elsewhere.
        return layout.read({"weight": blocks}, {})
    if format == "convrot_w4a4":
        codes = _random_bytes(generator, *rows, columns // 2)
        return layout.read({"weight": codes, "weight_scale": row_scales}, {})
    if format.endswith("_blockwise"):
        codes = (_trained(*shape, seed=seed) * 1000).clamp(-127, 127).to(layout.dtype)
        grid = (*rows[:-1], -(-rows[-1] // 32), columns // 32)
        scales = torch.rand(grid, generator=generator) * 1e-3 + 1e-4
        return layout.read({"weight": codes, "weight_scale": scales}, {"block_size": 32})
    if format.endswith("a8_int8"):
        tensors = {
            "weight": _random_bytes(generator, *rows, columns * layout.bits // 8),
            "weight_s_rel": (torch.rand(*rows, columns // 16, generator=generator) * 4).to(
                torch.float8_e4m3fn
            ),
            "weight_s_channel": row_scales,
            "weight_correction": torch.randn(*rows[:-1], columns // 16, rows[-1], generator=generator) * 1e-3,
        }
        if layout.bits % 2:
            del tensors["weight_correction"]
        if layout.bits == 3:
            tensors["weight_codebook"] = torch.linspace(-30, 30, 8)
        return layout.read(tensors, {})
    return quant.quantize(_trained(*shape, seed=seed), format)


@pytest.fixture
def trained():
    return _trained


@pytest.fixture
def packed():
    return _packed


@pytest.fixture(params=["int8_convrot", *(name for name in quant.QUANT_ALGOS if name != "plain")])
def any_format(request):
    return request.param


@pytest.fixture
def marker():
    """A `comfy_quant` tensor from bytes, or from anything that JSON can spell."""

    def encode(content):
        raw = content if isinstance(content, bytes) else json.dumps(content).encode()
        return torch.tensor(list(raw), dtype=torch.uint8)

    return encode


@pytest.fixture
def write(tmp_path):
    """Saves tensors with the `safetensors` package, and returns the path."""
    save_file = pytest.importorskip("safetensors.torch").save_file
    numbers = itertools.count()

    def save(tensors, metadata=None, name=None):
        path = tmp_path / (name or f"model-{next(numbers)}.safetensors")
        save_file({key: tensor.clone().contiguous() for key, tensor in tensors.items()}, path, metadata)
        return path

    return save


@pytest.fixture
def write_gguf(tmp_path):
    """Saves tensors, or (bytes, type name) pairs, with the `gguf` package. `describe` adds header fields."""
    gguf = pytest.importorskip("gguf")
    numbers = itertools.count()

    def save(tensors, architecture="flux", describe=lambda writer: None):
        path = tmp_path / f"model-{next(numbers)}.gguf"
        writer = gguf.GGUFWriter(path, architecture)
        describe(writer)
        for name, value in tensors.items():
            tensor, kind = value if isinstance(value, tuple) else (value, None)
            writer.add_tensor(name, tensor.numpy(), raw_dtype=kind and gguf.GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    return save


@pytest.fixture
def refusal():
    """Opens a file that must be refused by name and with a fix, and returns the error."""

    def refuse(path, cause, layer=None):
        with pytest.raises(quant.CheckpointError, match=cause) as caught:
            quant.open_checkpoint(path)
        error = caught.value
        assert str(error).startswith(path.name) and error.fix and "\n" not in str(error)
        assert error.layer == layer
        return error

    return refuse
