"""ConvRot layers in GGUF, whose markers are fields of the header."""

import json

import pytest
import torch

from paged_quant import quant
from paged_quant.tests.quant.support import same, values

ROTATED = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256, "weight_rotated": True}
INT4 = {"format": "int4_cr", "convrot_groupsize": 256, "quant_group_size": 64, "orig_shape": [48, 256]}


@pytest.fixture
def declared(write_gguf):
    def save(weight, marker, scale_type=torch.float32):
        text = marker if isinstance(marker, str) else json.dumps(marker)
        scales = weight.tensors["weight_scale"].to(scale_type)
        return write_gguf(
            {"a.weight": weight.tensors["weight"], "a.weight_scale": scales},
            describe=lambda writer: writer.add_string("comfy.gguf.quant.a.weight", text),
        )

    return save


@pytest.mark.parametrize(
    ("format", "columns", "marker"),
    [
        ("int8_convrot", 256, ROTATED),
        ("int8_tensorwise", 256, {"format": "int8_tensorwise"}),
        ("int8_tensorwise", 256, {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}),
        ("int8_tensorwise", 96, ROTATED),
    ],
    ids=["rotated", "plain", "flagged by an early converter", "too narrow to rotate"],
)
def test_q8_cr(declared, packed, format, columns, marker):
    weight = packed(format, (48, columns))
    path = declared(weight, marker)
    assert same(values(path), {"a.weight": weight.dequantize(torch.float32)})
    found = quant.open_checkpoint(path).entries["a.weight"]
    assert found.label == format and found.source.offset_of(found.tensors["weight"]) is not None


@pytest.mark.parametrize(
    ("options", "inputs"),
    [({"backing": "w4a4"}, "int4"), ({"backing": "w4a8", "linear_dtype": "int8"}, "int8")],
)
def test_q4_cr(declared, packed, options, inputs):
    weight = packed("convrot_w4a4")
    weight = weight.with_tensors(
        weight.tensors | {"weight_scale": weight.tensors["weight_scale"].half().float()}
    )
    path = declared(weight, INT4 | options, torch.float16)
    assert same(values(path), {"a.weight": weight.dequantize(torch.float32)})
    assert quant.open_checkpoint(path).entries["a.weight"].options["linear_dtype"] == inputs


@pytest.mark.parametrize("marker", [INT4, {"format": "int1_cr", "backing": "w1a16"}])
def test_another_format_is_named_and_the_file_is_not_blamed(declared, packed, refusal, marker):
    error = refusal(declared(packed("convrot_w4a4"), marker), f"'{marker['format']}' is unknown", "a")
    assert isinstance(error, quant.UnsupportedFile)


def test_a_damaged_marker(declared, packed, refusal):
    refusal(declared(packed("int8_convrot"), '{"format": '), "not valid JSON", "a")
