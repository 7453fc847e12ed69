"""How the usual kinds of block are planned. The last three are those of models that ComfyUI 0.33 lacks."""

import contextlib
import gc
import weakref
from collections import Counter

import numpy
import pytest
import torch
from torch.nn import functional

from paged_quant.runtime import KroneckerBranch, LayerPatch, LowRankBranch
from paged_quant.runtime.fusing import products
from paged_quant.runtime.fusing.attention import Attention
from paged_quant.runtime.fusing.operands import Context
from paged_quant.runtime.fusing.recorder import Recorder, Unrecordable
from paged_quant.tests.fusing.support import attention, error, recorder_for

kitchen = pytest.importorskip("comfy_kitchen")

BF16, WIDTH, HEAD, TOKENS, CUT = torch.bfloat16, 256, 128, 48, 16
SQUARE, GATED = (WIDTH, WIDTH), [(WIDTH, 4 * WIDTH), (2 * WIDTH, WIDTH)]


@pytest.fixture
def normal(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype=BF16: torch.randn(shape, generator=generator).to(device, dtype)


@pytest.fixture
def planned(paged, normal):
    """Holds `block(layers, x)` against itself unrecorded, and counts the kinds of its steps."""

    def run(block, sizes, items=1, tokens=TOKENS, prepare=lambda layers: None):
        layers, model = paged(*sizes, dtype=BF16, quantize="int8_convrot")
        prepare([each.layer for each in layers])
        recorder, x = recorder_for(model), normal(items, tokens, WIDTH)
        with model.step():
            right, found = block(layers, x.clone()), recorder.run(block, layers, x.clone())
        assert error(found.float() - x, right.float() - x) < 0.03 and recorder.breaks == []
        feeders = [step.feeder for step in recorder.steps if getattr(step, "feeder", None)]
        return Counter(map(kind_of, [*recorder.steps, *feeders]))

    return run


def kind_of(step):
    if isinstance(step, Attention):
        return f"attention{', turning' * (step.q.turns and step.k.turns)}"
    if isinstance(step, products.Product):
        return f"{len(step.linears)} layers{', residual' * bool(step.residual)}"
    if all(node.layout.count <= 8 * WIDTH for node in step.makes) and step.makes:
        return "a table"
    return type(step).__name__


def turned(normal, rope=kitchen.rms_rope):
    table, weight = normal(1, TOKENS, 1, HEAD // 2, 2, 2, dtype=torch.float32) / 2, normal(HEAD)

    def turn(q, k, v):
        q, k, v = (each.unflatten(2, (-1, HEAD)) for each in (q, k, v))
        return *rope(q, k, table, weight, weight, 1e-6), v

    return turn


@pytest.mark.parametrize(("items", "tokens"), [(1, 700), (2, 300), (5, 100)])
@pytest.mark.parametrize("adapter", [None, "lora", "lokr"])
@pytest.mark.parametrize("piece_bytes", [products.PIECE_BYTES, 1])
def test_a_feed_forward_whole_and_in_pieces(
    planned, normal, monkeypatch, items, tokens, adapter, piece_bytes
):
    monkeypatch.setattr(products, "PIECE_BYTES", piece_bytes)
    table = normal(3, items, 4, 1, WIDTH)

    def patch(layers):
        if adapter == "lora":
            layers[1].set_patch(
                LayerPatch((LowRankBranch(torch.randn(512, 8), torch.randn(8, WIDTH), 0.01),))
            )
        if adapter == "lokr":
            layers[2].set_patch(LayerPatch((KroneckerBranch(torch.randn(4, 8), torch.randn(64, 64), 0.03),)))

    def block(layers, x):
        scale, shift, gate = (each.expand(-1, -1, tokens // 4, -1).flatten(1, 2) for each in table)
        y = functional.rms_norm(x, (WIDTH,), eps=1e-6) * (1 + scale) + shift
        return x + gate * layers[2](functional.silu(layers[0](y)) * layers[1](y))

    steps = planned(block, [(WIDTH, 512), (WIDTH, 512), (512, WIDTH)], items, tokens, patch)
    assert steps == {"2 layers": 1, "1 layers, residual": 1}


def test_chunks_of_another_packs_are_each_fused(planned):
    def block(layers, x):
        y = functional.layer_norm(x, (WIDTH,))
        return x + torch.cat(
            [layers[1](functional.gelu(layers[0](each))) for each in y.chunk(3, dim=1)], dim=1
        )

    assert planned(block, [(WIDTH, 512), (512, WIDTH)]) == {"1 layers": 6, "Assemble": 1, "TorchCall": 1}


def test_a_cached_prefix_and_rows_that_are_modulated_again_as_in_qwen_image_2_1(planned, normal):
    turn, scales, gates, zero = (
        turned(normal),
        normal(2, 1, 1, WIDTH),
        normal(2, 1, 1, WIDTH),
        normal(1, 1, WIDTH) * 0,
    )
    cached = normal(2, 1, 8, 2, HEAD)

    def modulated(x):
        y = kitchen.adaln(x, scales[0], zero, 1e-6)
        y[:, :CUT] = kitchen.adaln(x[:, :CUT], scales[1], zero, 1e-6)
        return y

    def add(x, y):
        x[:, CUT:].addcmul_(y[:, CUT:], gates[0])
        x[:, :CUT].addcmul_(y[:, :CUT], gates[1])

    def block(layers, x):
        y = modulated(x)
        q, k, v = turn(*(layer(y) for layer in layers[:3]))
        add(x, layers[3](attention(q, torch.cat((cached[0], k), dim=1), torch.cat((cached[1], v), dim=1))))
        first, second = layers[4](modulated(x)).chunk(2, dim=2)
        add(x, layers[5](functional.silu(first).mul_(second)))
        return x

    steps = planned(block, [*[SQUARE] * 4, *GATED])
    assert steps == {
        "3 layers": 1,
        "Assemble": 2,
        "attention, turning": 1,
        "1 layers": 1,
        "1 layers, residual": 2,
    }


def test_attention_beside_the_feed_forward_with_a_modulation_for_each_span_as_in_flux_3(planned, normal):
    turn, spans = (
        turned(normal),
        [(slice(0, 32), normal(3, 1, 1, WIDTH)), (slice(32, None), normal(3, 1, 1, WIDTH))],
    )

    def block(layers, x):
        y = kitchen.adaln(x, *spans[0][1][:2], 1e-6)
        y[:, spans[1][0]] = kitchen.adaln(x[:, spans[1][0]], *spans[1][1][:2], 1e-6)
        projected, (first, second) = [layer(y) for layer in layers[:3]], layers[4](y).chunk(2, dim=2)
        attended = layers[3](attention(*turn(*projected)))
        both = torch.addcmul(
            attended, layers[5](functional.silu(first).mul_(second)), attended.new_ones(WIDTH)
        )
        for rows, table in spans:
            x[:, rows].addcmul_(both[:, rows], table[2])
        return x

    steps = planned(block, [*[SQUARE] * 4, *GATED])
    del steps["a table"]
    assert steps == {
        "4 layers": 1,
        "attention, turning": 1,
        "1 layers": 1,
        "1 layers, residual": 1,
        "Pass": 1,
    }


def test_an_activation_that_we_have_never_seen_as_in_moss_image(planned, normal):
    turn, table, weight = turned(normal, kitchen.rms_rope_split_half), normal(3, 1, 1, WIDTH), normal(WIDTH)

    def modulated(x):
        return kitchen.rms_adaln(x, weight * (1 + table[0]) - 1, table[1], 1e-6)

    def block(layers, x):
        x.addcmul_(layers[1](attention(*turn(*layers[0](modulated(x)).chunk(3, dim=2)))), table[2])
        values, gates = layers[2](modulated(x)).chunk(2, dim=2)
        capped = gates.div(4.0).tanh_().mul_(4.0).mul_(gates.sigmoid()) * values.div(25.0).tanh_().mul_(25.0)
        return x.addcmul_(layers[3](capped), table[2])

    steps = planned(block, [(WIDTH, 3 * WIDTH), SQUARE, *GATED])
    del steps["a table"]
    assert steps == {"1 layers": 2, "attention, turning": 1, "1 layers, residual": 2}


@pytest.mark.parametrize("way", ["assigned", "joined", "swapped", "with another's rest", "read again"])
def test_heads_that_take_turns_with_a_bare_norm_and_a_rope_on_a_part_as_in_h3s_vae(planned, normal, way):
    table = normal(2, TOKENS, 1, 24, 2, 2) / 2

    def block(layers, x):
        q, k, v = layers[0](x).unflatten(2, (-1, 3 * 64)).chunk(3, dim=3)
        more = q.flatten(2) if way == "read again" else x
        q, k = (functional.rms_norm(each, (64,), eps=1e-5) for each in (q, k))
        starts = kitchen.apply_rope_split_half(q[..., :48], k[..., :48], table)
        if way in ("joined", "with another's rest"):
            pairs = zip(starts, (q, k) if way == "joined" else (k, q), strict=True)
            q, k = (torch.cat((start, whole[..., 48:]), dim=3) for start, whole in pairs)
        else:
            q[..., :48], k[..., :48] = starts[:: -1 if way == "swapped" else 1]
        return more + layers[1](attention(q, k, v).nan_to_num_(0.0))

    steps = planned(block, [(WIDTH, 3 * WIDTH), SQUARE], items=2)
    if way in ("assigned", "joined"):
        assert steps == {"1 layers": 1, "attention, turning": 1, "1 layers, residual": 1}


@pytest.mark.parametrize(
    "block",
    [
        lambda layer, x: torch.cat([x[:, :1].expand(-1, 4, -1)] * 2, dim=1),
        lambda layer, x: x + x[:, :1] * layer(x[:1] * 2),
        lambda layer, x: x + layer(x[0]),
        lambda layer, x: layer(x) + torch.arange((x > -99).sum() // (2 * TOKENS), device=x.device),
        lambda layer, x: x + (x * 2).copy_(1.5) + (x * 2).copy_(other=x),
        lambda layer, x: x * numpy.float64(0.3) + functional.silu(x * 7),
        lambda layer, x: kitchen.adaln(x[:1], x[:, :1], x[:, 1:2], 1e-6) if x.is_cpu else x,
    ],
)
def test_rarer_forms(paged, normal, block):
    (layer,), model = paged(SQUARE)
    x = normal(2, TOKENS, WIDTH, dtype=torch.float32)
    torch.testing.assert_close(
        recorder_for(model).run(block, layer, x), block(layer, x), rtol=1e-4, atol=1e-4
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("way", ["scripted", "written, then scripted", "caught", "vmap"])
def test_code_that_goes_past_the_recorder_is_refused_before_anything_has_run(paged, normal, way):
    (layer,), model = paged(SQUARE)
    recorder, x = recorder_for(model), normal(1, TOKENS, WIDTH, dtype=torch.float32)
    scripted, before = torch.jit.CompilationUnit("def f(x):\n    return x * x.sigmoid()\n").f, x.clone()

    def block(x):
        if way == "vmap":
            return torch.vmap(torch.mul)(layer(x), x)
        with contextlib.suppress(*[Exception] * (way == "caught")):
            return scripted(layer(x) if way == "scripted" else x.add_(layer(x)))

    with pytest.raises(Unrecordable):
        recorder.run(block, x)
    assert type(x) is torch.Tensor and torch.equal(x, before) and recorder.has_run == (way == "vmap")


def test_a_sum_that_grows_term_by_term_holds_few_terms_at_once(paged, normal):
    layers, model = paged(*[SQUARE] * 12)
    recorder, x = recorder_for(model), normal(1, TOKENS, WIDTH, dtype=torch.float32)

    def block(x):
        return sum((layer(x).tanh() for layer in layers), x)

    assert error(recorder.run(block, x), block(x)) < 1e-5
    assert max(len({*step.makes, *(view.ref.node for view in step.views())}) for step in recorder.steps) <= 5


def test_experts_make_no_plan_for_each_number_of_tokens(paged, normal):
    (first, expert), model = paged(SQUARE, SQUARE, dtype=BF16)
    recorder = recorder_for(model)

    def block(x):
        x = first(functional.silu(x))[0]
        (chosen,) = torch.where(x[:, :2].topk(1).indices[:, 0] == 0)
        return x.index_add(0, chosen, expert(x[chosen] * 2))

    for _ in range(3):
        x = normal(1, TOKENS, WIDTH)
        assert error(recorder.run(block, x), block(x)) < 0.01 and len(recorder.steps) == 1


def test_a_later_call_with_other_numbers_needs_no_new_plan_and_nothing_outlives_it(paged, normal):
    (layer,), model = paged(SQUARE, dtype=BF16)
    recorder = recorder_for(model)
    gc.disable()
    try:
        for number in (0.3, 0.7, 1e-3, 5, 6):
            x = normal(1, TOKENS, WIDTH)
            y = recorder.run(lambda x, number: layer(functional.silu(x) * number), x, number)
            assert error(y, layer(functional.silu(x) * number)) < 0.01 and len(recorder.steps) == 1
            references = weakref.ref(x), weakref.ref(y)
            del x, y
            assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


def test_a_tensor_that_a_later_step_keeps_is_its_own_and_the_recorder_needs_no_collector(paged, normal):
    (layer,), model = paged(SQUARE, dtype=BF16)
    recorder, kept, inputs = Recorder(Context(model.device, model)), [], normal(4, 1, TOKENS, WIDTH)

    def block(x, keeps):
        hidden = functional.silu(x)
        kept.extend([hidden] * keeps)
        return layer(hidden) * len(hidden)

    gc.disable()
    try:
        for x, keeps in zip(inputs, (False, True, False, True), strict=True):
            with recorder.step({}):
                assert error(recorder.run(block, x, keeps), block(x, False)) < 0.01
        assert error(torch.stack(kept), functional.silu(inputs[1::2])) < 0.01
        reference = weakref.ref(recorder)
        del recorder
        assert reference() is None
    finally:
        gc.enable()
