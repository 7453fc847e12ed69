"""The fused passes and the opened linear layer: twins against plain formulas, and kernels against twins."""

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from paged_quant.harness.packed_weights import FORMATS, on_device, random_weight
from paged_quant.quant import PackedWeight
from paged_quant.quant.formula import FIRST, ONE, OPERATIONS, layer_norm, rms_norm
from paged_quant.quant.fusion import Form, Heads, Norm, Operand, Prologue, Residual, Rope
from paged_quant.quant.ops import LowRank, Unsupported, passes, plan_linear
from paged_quant.quant.ops.products import bind_product, form_of
from paged_quant.quant.rotation import rotate
from paged_quant.tests.kernels.support import (
    BF16,
    EVERY_TILE,
    F16,
    F32,
    GPU,
    Layer,
    assert_same_bits,
    error,
    normal,
    plan_in_fp8,
    plan_of_tile,
)

E4M3 = torch.float8_e4m3fn
ENTRIES = torch.tensor([2, 0, 0, 1, 2], dtype=torch.int32)
A, B, C, D = (("operand", place) for place in range(1, 5))
NUMBER, GELU = ("number", 0), ("gelu_tanh", FIRST)


def to(device, value):
    """Keeps strides, which `Tensor.to` does not for a slice."""

    def move(tensor):
        whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).to(device, copy=True)
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return tree_map_only(torch.Tensor, move, value)


def prologue(name, width, dtype):
    """A prologue on strided rows, and its value in f64 by torch's own functions."""
    wide = normal(2, 7, 2 * width + 8, dtype=dtype) + 0.25
    x, other = wide[:, 2:, :width], wide[:, :5, width + 8 :]
    scale, shift = normal(2, 3, 2 * width, dtype=dtype, size=0.3, seed=1).chunk(2, dim=2)
    weight, bias = normal(2, width, dtype=dtype, seed=2)
    x64, w64, gelu = x.double(), weight.double(), lambda v: functional.gelu(v, approximate="tanh")
    if name == "layer norm":
        value = functional.layer_norm(x64, (width,), w64, bias.double(), 1e-2)
        value = value * (1 + scale[:, ENTRIES].double()) + shift[:, ENTRIES]
        normed = "add", ("mul", layer_norm(FIRST, NUMBER), A), B
        others = (
            *(Operand(each[None, None]) for each in (weight, bias)),
            *(Operand(each, ENTRIES) for each in (scale, shift)),
        )
        return Prologue(x, ("add", ("mul", normed, ("add", ONE, C)), D), others, (1e-2,)), value
    if name == "rms norm":
        value = functional.rms_norm(x64, (width,), 1 + w64, 1e-2) * scale[:, :1].double()
        formula = "mul", ("mul", rms_norm(FIRST, NUMBER), ("add", A, ONE)), B
        return Prologue(
            x, formula, (Operand(weight.float()[None, None]), Operand(scale[:, :1])), (1e-2,)
        ), value
    if name == "gelu after a lead":
        value = torch.cat((other[..., :40].double(), gelu(x64[..., 40:])), dim=2)
        return Prologue(x[..., 40:], GELU, lead=other[..., :40]), value
    if name == "swiglu":
        return Prologue(x, ("mul", ("silu", FIRST), A), (Operand(other),)), functional.silu(x64) * other
    if name == "sigmoid gate":
        return Prologue(x, ("mul", ("sigmoid", FIRST), A), (Operand(other),)), x64.sigmoid() * other
    if name == "head gates":
        logits = normal(2, 5, 2, dtype=dtype, size=3, seed=3)
        gates = logits.double().sigmoid().repeat_interleave(width // 2, dim=2)
        return Prologue(x, ("mul", FIRST, ("sigmoid", A)), (Operand(logits),)), x64 * gates
    if name == "from f32":
        return Prologue(x.float(), GELU, cast=dtype), gelu(x64)
    return Prologue(x), x64


@pytest.mark.parametrize(
    ("name", "width", "dtype", "form"),
    [
        ("layer norm", 3072, BF16, Form(torch.int8, 256)),
        ("layer norm", 1168, F16, None),
        ("rms norm", 3840, BF16, Form(E4M3)),
        ("rms norm", 336, F32, Form(torch.int8, 16)),
        ("gelu after a lead", 1344, BF16, Form(torch.int8, 64)),
        ("gelu after a lead", 3072, BF16, Form(E4M3)),
        ("gelu after a lead", 24576, F16, None),
        ("swiglu", 32768, BF16, Form(torch.int8, 256)),
        ("sigmoid gate", 80, F16, Form(torch.int8, 4)),
        ("head gates", 256, BF16, None),
        ("from f32", 256, F16, None),
        ("head gates", 4096, BF16, Form(E4M3)),
        ("plain", 5376, BF16, Form(torch.int8)),
    ],
)
def test_a_prologue_gives_its_formula(name, width, dtype, form, device):
    source, expected = prologue(name, width, dtype)
    values, scales = passes.prepare(to(device, source), form)
    if form is None:
        assert values.dtype == dtype and error(values, expected) < torch.finfo(dtype).eps / 2
        return
    twin = passes.prepare(source, form)
    assert error(scales, twin.scales) < 1e-5
    # A value that falls between two codes may go either way.
    assert (values.cpu().float() != twin.values.float()).float().mean() < 0.002
    decoded = values.cpu().float() * scales.cpu().unsqueeze(2)
    decoded = rotate(decoded, form.group) if form.group else decoded
    assert error(decoded, expected) < (0.03 if form.codes == E4M3 else 0.02)


def test_siblings_in_several_forms_each_get_what_they_would_alone(device):
    source, forms = to(device, prologue("rms norm", 512, BF16)[0]), [Form(E4M3), None, Form(torch.int8, 256)]
    together = passes.prepare_for(source, forms)
    for form in forms:
        assert_same_bits(together[form].values, passes.prepare(source, form).values)


def test_every_operation_gives_its_twins_value_also_for_infinities_and_nan(device):
    x, other = normal(2, 1, 4, 256, dtype=F32, size=3)
    x[0, 0, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, 7e4])
    bounds = (("constant", value) for value in (0.0, 65504.0, -65504.0, 65520.0))
    operands = dict.fromkeys(("add", "sub", "mul", "div", "max", "min"), (A,)) | {"finite": tuple(bounds)}
    for name in OPERATIONS:
        source = Prologue(x, (name, FIRST, *operands.get(name, ())), (Operand(other),))
        expected, values = (passes.prepare(to(each, source), None).values.cpu() for each in ("cpu", device))
        if name.startswith("gelu"):  # Torch's own kernels differ on infinities.
            expected, values = expected[:, 1:], values[:, 1:]
        torch.testing.assert_close(values, expected, rtol=2e-5, atol=2e-6, equal_nan=True, msg=name)
        if name == "finite":
            assert values[0, 0, :4].tolist() == [0, 65504, -65504, 65504]


def test_a_broken_token_stays_broken_and_alone(device):
    x = normal(1, 3, 512).to(device)
    x[0, 1, 300] = float("nan")
    scales = passes.prepare(Prologue(x, GELU), Form(torch.int8, 256)).scales
    assert scales.isnan().tolist() == [[False, True, False]]


def test_a_norm_before_the_residual(device):
    (y, x), gate, weight = normal(2, 2, 5, 1288), normal(2, 3, 1288, seed=1), normal(1288, seed=2)
    expected = x + gate[:, ENTRIES] * functional.rms_norm(y.double(), (1288,), weight.double(), 1e-5)
    formula = "add", FIRST, ("mul", C, ("mul", rms_norm(A, NUMBER), B))
    others = Operand(y), Operand(weight[None, None]), Operand(gate, ENTRIES)
    source = to(device, Prologue(x, formula, others, (1e-5,)))
    passes.write(source, source.x)
    assert error(source.x, expected) < 0.003


@pytest.mark.parametrize(
    ("heads", "head", "whole_row", "pairs", "split", "table_heads", "table_dtype"),
    [
        ((24, 24), 128, False, 64, False, 1, F32),
        ((6, 2), 128, False, 64, False, 1, BF16),
        ((56, 56), 128, False, 48, True, 1, BF16),
        ((40, 40), 128, True, 64, False, 1, F32),
        ((9, 9), 64, True, 32, True, 9, BF16),
        ((3, 3), 64, True, 12, False, 3, F16),
        ((5, 5), 128, True, 0, False, 1, F32),
    ],
)
def test_norm_and_rope(heads, head, whole_row, pairs, split, table_heads, table_dtype, device):
    widths = [count * head for count in heads]
    buffer, table = normal(2, 5, sum(widths) + 16), normal(2, 5, table_heads, pairs, 2, 2, dtype=table_dtype)
    spans = widths if whole_row else [head, head]
    norms = [Norm(1e-2, normal(span, seed=seed), plus_one=not whole_row) for seed, span in enumerate(spans)]
    expected = buffer.double()
    for part, norm in zip(expected[..., 16:].split(widths, dim=2), norms, strict=True):
        groups, weight = part.unflatten(2, (-1, len(norm.weight))), norm.weight.double() + norm.plus_one
        groups.copy_(functional.rms_norm(groups, weight.shape, weight, norm.eps))
        for pair in range(pairs):
            places = [pair, pair + pairs] if split else [2 * pair, 2 * pair + 1]
            values = part.unflatten(2, (-1, head))
            values[..., places] = (table[:, :, :, pair].double() @ values[..., places, None])[..., 0]

    buffer, norms, rope = to(device, (buffer, norms, Rope(table, split) if pairs else None))
    q, k = buffer[..., 16:].split(widths, dim=2)
    by_heads = q.new_empty(2, heads[0], 5, head).transpose(1, 2)
    passes.turn_into(Heads(q.unflatten(2, (-1, head)), norms[0], rope), by_heads)
    passes.norm_and_rope((q, k), norms, head, rope)
    assert_same_bits(by_heads.flatten(2), q)
    assert error(buffer, expected) < 0.003
    assert_same_bits(buffer[..., :16], expected[..., :16].to(BF16))


@pytest.mark.parametrize("heads", [1, 5, 32])
def test_heads_that_take_turns_in_a_row_get_the_bits_of_those_side_by_side(heads, device):
    buffer, norm = normal(2, 5, heads, 3, 64, dtype=F16), Norm(1e-5, normal(64, dtype=F16))
    rope = Rope(normal(2, 5, 1, 24, 2, 2, dtype=F16), split=True)
    buffer, norm, rope = to(device, (buffer, norm, rope))
    (q, k, v), apart = buffer.unbind(3), [each.flatten(2).clone() for each in buffer.unbind(3)]
    out = q.new_empty(q.shape)
    passes.turn_into(Heads(q, norm, rope), out)
    passes.norm_and_rope((q, k), (norm, norm), 64, rope)
    passes.norm_and_rope(apart[:2], (norm, norm), 64, rope)
    for found, expected in zip((q, k, v, out), (*apart, apart[0]), strict=True):
        assert_same_bits(found.flatten(2), expected)


@pytest.mark.gpu
def test_an_operand_that_a_kernel_would_misread_is_refused():
    x, table = normal(2, 5, 264).to(GPU), normal(2, 3, 256).to(GPU)
    good = x[..., :256]
    for source in (
        Prologue(x[..., 4:260], GELU),
        Prologue(good[:, :0], GELU),
        *(
            Prologue(good, ("mul", FIRST, A), (operand,))
            for operand in (
                Operand(table),
                Operand(table[:, :1].cpu()),
                Operand(table, ENTRIES[:4].to(GPU)),
                Operand(good[:, :4]),
                Operand(table[:, :1, :100]),
            )
        ),
    ):
        with pytest.raises(Unsupported):
            passes.prepare(source, None)


def product_of(layer, plan, device):
    bias, low_rank = to(device, (layer.bias, layer.low_rank))
    return bind_product(plan, on_device(layer.weight.tensors, device), bias, low_rank and LowRank(*low_rank))


@pytest.mark.parametrize("matmul", ["auto", "fast"])
@pytest.mark.parametrize("capability", [(7, 5), (8, 6), (8, 9), (9, 0)])
def test_every_format_takes_a_prologue_and_a_residual(matmul, capability, device):
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < capability:
        pytest.skip("the card cannot run this generation's code")
    x, residual = normal(2, 5, 256), Residual(normal(2, 5, 64, size=0.1, seed=4), normal(2, 3, 64), ENTRIES)
    # On a GPU each format is a kernel to compile, so each case takes a share of them.
    formats = FORMATS if device.type == "cpu" else FORMATS[sum(capability) % 4 :: 4]
    weights = [random_weight(format, 64, 256) for format in formats]
    weights += [
        PackedWeight.plain(normal(64, 256)),
        random_weight("nvfp4", 64, 256, extras=("pre_quant_scale",)),
    ]
    for weight in weights:
        layer = Layer(weight, rank=16)
        plan = plan_linear(weight, BF16, device, matmul, "native", capability=capability)
        form = form_of(plan, on_device(weight.tensors, device), 256)
        prepared = passes.prepare(to(device, Prologue(x, GELU)), form)
        y = product_of(layer, plan, device)(prepared, None, to(device, residual))
        expected = layer.exact(functional.gelu(x.double(), approximate="tanh"))
        limit = 0.01 if plan.kernel.endswith("float matmul") else 0.05
        assert error(y, residual.x + residual.gate[:, ENTRIES] * expected) < limit, (
            weight.label,
            plan.kernel,
        )


def residual_of(items, tokens, n, gated):
    entries = (torch.arange(tokens, dtype=torch.int32) * 7 // 3) % 3
    gate = normal(items, 3, 2 * n, seed=5)[..., n:]
    return Residual(normal(items, tokens + 1, n, seed=4)[:, 1:], *((gate, entries) if gated else ()))


@pytest.mark.gpu
@pytest.mark.parametrize("tile", EVERY_TILE, ids=str)
def test_the_fused_residual_gives_the_twins_bits(tile):
    for items, tokens, n, k, gated in [
        (1, 5, 8, 16, True),
        (2, 65, 264, 208, False),
        (3, 701, 4360, 256, True),
    ]:
        layer, x = Layer(random_weight("int8_tensorwise", n, k)), Prologue(normal(items, tokens, k))
        twin = plan_linear(layer.weight, BF16, "cpu", capability=(8, 6))
        plan = plan_of_tile(layer.weight, tile)
        prepared, residual = passes.prepare(x, twin.form), residual_of(items, tokens, n, gated)
        expected = product_of(layer, twin, "cpu")(prepared, None, residual)
        product, (prepared, residual) = product_of(layer, plan, GPU), to(GPU, (prepared, residual))
        assert_same_bits(product(prepared, None, residual), expected)
        in_place = residual.x.contiguous()
        assert_same_bits(product(prepared, in_place, residual._replace(x=in_place)), expected)


@pytest.mark.parametrize(
    ("format", "rank", "dtype", "capability"),
    [
        ("int8_convrot", 32, BF16, (8, 6)),
        ("int8_convrot", 80, F16, None),
        ("float8_e4m3fn", 16, BF16, (9, 0)),
        ("gguf_q4_k", 32, BF16, (8, 6)),
        ("gguf_q8_0", 32, BF16, None),
    ],
)
def test_a_lora_into_part_of_a_joint_tensor(format, rank, dtype, capability, device):
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (capability or (0, 0)):
        pytest.skip("the card cannot run this generation's code")
    layer, x = Layer(random_weight(format, 136, 1280), dtype, rank), normal(2, 77, 1280, dtype=dtype)
    layer.low_rank.up.mul_(8)  # so that the term is most of the result
    plan = plan_linear(layer.weight, dtype, device, capability=capability)
    joint = torch.zeros(2, 80, 136, dtype=dtype, device=device)
    product_of(layer, plan, device)(passes.prepare(Prologue(x.to(device)), plan.form), joint[:, 3:], None)
    assert error(joint[:, 3:], layer.exact(x)) < (0.035 if "fp8" in plan.kernel else 0.012)
    assert not joint[:, :3].any()


@pytest.mark.parametrize("capability", [(8, 9), (12, 0)])
def test_an_fp8_row_does_not_depend_on_its_batch(capability, device):
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("the card has no fp8")
    layer, x = Layer(random_weight("float8_e4m3fn", 64, 256)), normal(2, 20, 256).to(device)
    x[1] *= 37
    chosen = plan_linear(layer.weight, BF16, device, capability=capability)
    for plan in (chosen, plan_in_fp8(layer.weight, BF16, device, capability)):
        linear = layer.bind(plan, device)
        assert_same_bits(linear(x)[:1], linear(x[:1]))
