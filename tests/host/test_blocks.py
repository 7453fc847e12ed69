"""Fused blocks give the host's result, or step aside and say why."""

import uuid
from dataclasses import replace

import pytest

from paged_quant.harness import SAMPLING, TINY_MODELS, Graph, newest_entry, write_adapter
from paged_quant.tests.host.support import Host, assert_same_bits, error

pytestmark = pytest.mark.comfy

ADA = 89
SINGLE = "comfy.ldm.flux.layers:SingleStreamBlock.forward"


def probe(host, node, **inputs):
    graph = Graph()
    graph.add(node, nonce=uuid.uuid4().hex, **inputs)
    return host.server.run(graph)


@pytest.fixture(autouse=True)
def restored(host):
    yield
    probe(host, "ProbeRestore")


@pytest.fixture
def eight_bits(host):
    """On a CPU, both loaders then quantize their inputs as on an Ada card. A GPU uses its own kernels."""
    if not host.on_gpu:
        host.server.free()
        probe(host, "ProbePlanFor", multiprocessors=0, generation=ADA)
        probe(host, "ProbeSetNumber", name="comfy.model_management:SUPPORT_FP8_OPS", value=1)
    yield
    if not host.on_gpu:
        probe(host, "ProbePlanFor", multiprocessors=0, generation=0)
        host.server.free()


def file_of(host, architecture, format="bf16"):
    if not host.models.has(architecture):
        pytest.skip(f"this ComfyUI has no {architecture}")
    return host.models.model(architecture, format)


def reasons(host, name, result):
    """By the blocks' names; None for those that are fused."""
    ours = [entry for entry in result.ui("vbar_stats")[0]["models"] if entry["owner"] == "paged_quant"]
    return {group["names"]: group["reason"] for group in newest_entry({"models": ours}, name)["blocks"]}


def assert_all_fused(host, name, result):
    if name.startswith("ltx"):
        host.skip_before_0_33("LTX's block takes another form of rope, so ours steps aside")
    assert set(reasons(host, name, result).values()) == {None}


def beside_stock(host, name, size, change, **sampler):
    """Our result, held against stock's, with the model that `change(graph, model)` makes."""

    def run(paged):
        graph = Graph()
        inputs = {key: make(graph) for key, make in sampler.items()}
        graph.record(graph.stats(graph.sample(change(graph, graph.model(name, paged=paged)), size, **inputs)))
        return host.server.run(graph)

    ours, stock = run(True), run(False).tensor
    assert error(ours.tensor, stock) < host.rounding * size.cfg
    return ours


def unchanged(graph, model):
    return model


@pytest.mark.parametrize("architecture", TINY_MODELS)
def test_a_float_model_is_fused_and_gives_stocks_result(host, architecture):
    name, size = file_of(host, architecture), replace(SAMPLING[architecture], cfg=2.0, batch=2, steps=1)
    assert_all_fused(host, name, beside_stock(host, name, size, unchanged))


@pytest.mark.usefixtures("eight_bits")
@pytest.mark.parametrize("format", ["int8_convrot", "fp8"])
@pytest.mark.parametrize("architecture", TINY_MODELS)
def test_a_quantized_model_errs_no_more_than_stocks(host, architecture, format):
    host.skip_unless_stock_reads(format)
    name, size = file_of(host, architecture, format), replace(SAMPLING[architecture], steps=1)
    for loras in ([], [write_adapter(host.models, architecture)]):
        exact = host.stock_latent(file_of(host, architecture), loras=loras, size=size)
        ours = host.result(name, loras=loras, size=size)
        assert_all_fused(host, name, ours)
        stocks = error(host.latent(name, loras=loras, size=size, paged=False), exact)
        print(f"{name}, {len(loras)} LoRAs: {error(ours.tensor, exact) / stocks:.3f} of stock's error")
        assert error(ours.tensor, exact) < 1.25 * stocks


@pytest.mark.usefixtures("eight_bits")
@pytest.mark.parametrize("architecture", TINY_MODELS)
def test_the_bits_are_the_same_cold_and_warm_and_on_any_card(host, architecture):
    name = host.copy_of(file_of(host, architecture, "fp8")).name
    size = replace(SAMPLING[architecture], cfg=3.0, steps=1)
    first = host.latent(name, size=size)
    for watermark in (host.half_of(name), 0):
        assert_same_bits(host.latent(name, size=size, watermark=watermark), first)
    # With stock's loader, only the larger of these cards joins the two prompts in a batch.
    by_card = []
    for free in (4000, 24000):
        probe(host, "ProbeFreeMemory", free_mib=free, needs_mib=2000)
        by_card.append(host.latent(name, size=size))
    assert_same_bits(*by_card)


@pytest.mark.parametrize("architecture", ["flux2_tiny", "qwen_image_tiny", "krea2_tiny"])
def test_reference_latents_at_timestep_zero(host, architecture):
    name, size = file_of(host, architecture), SAMPLING[architecture]

    def with_reference(graph):
        latent = graph.sample(graph.model(name, paged=False), replace(size, steps=1, seed=5))
        prompt = graph.add("ReferenceLatent", conditioning=graph.conditioning(size), latent=latent)
        method = {"reference_latents_method": "index_timestep_zero"}
        return graph.add("FluxKontextMultiReferenceLatentMethod", conditioning=prompt, **method)

    ours = beside_stock(host, name, size, unchanged, positive=with_reference)
    assert_all_fused(host, name, ours)
    assert error(ours.tensor, host.latent(name, size=size)) > host.rounding


@pytest.mark.parametrize(
    ("function", "old", "new", "why"),
    [
        (SINGLE, "(1 + mod.scale)", "(1.3 + mod.scale)", "computes something else"),
        (
            "comfy.ldm.flux.layers:apply_mod",
            "tensor * m_mult",
            "tensor * m_mult * 2",
            "computes something else",
        ),
        (SINGLE, "return x", "return x * (1 + ('sigmas' in transformer_options))", "the option sigmas"),
    ],
)
def test_a_changed_host_gives_its_own_picture_and_a_reason(host, function, old, new, why):
    name, size = file_of(host, "flux_tiny"), SAMPLING["flux_tiny"]
    before = host.latent(name, size=size)
    probe(host, "ProbeEditHost", function=function, old=old, new=new)
    ours = beside_stock(host, name, size, unchanged)
    assert error(ours.tensor, before) > 2 * host.rounding
    assert why in reasons(host, name, ours)["single_blocks.0-3"] and why in host.server.log()

    probe(host, "ProbeRestore")
    again = host.result(name, size=size)
    assert_all_fused(host, name, again)
    assert_same_bits(again.tensor, before)


@pytest.mark.parametrize("guard", ["x.dtype == torch.float16", "False and comfy.model_management.clamp_fp16"])
def test_a_host_that_guards_against_fp16s_overflows_keeps_its_block(host, guard):
    """A trial in f32 cannot see such a guard, and without it the picture may be black."""
    name, size = file_of(host, "wan_tiny"), replace(SAMPLING["wan_tiny"], steps=1)

    def run(dtype):
        return host.run(lambda g: g.add("ModelComputeDtype", model=g.model(name), dtype=dtype), size)

    assert_all_fused(host, name, run("fp16"))
    guarded = {"old": "return x", "new": f"return x.clamp(-65504, 65504) if {guard} else x"}
    probe(host, "ProbeEditHost", function="comfy.ldm.wan.model:WanAttentionBlock.forward", **guarded)
    (reason,) = reasons(host, name, run("fp16")).values()
    assert "treats fp16 in a way of its own" in reason
    assert_all_fused(host, name, run("fp32"))


def test_a_change_that_is_far_below_the_rounding_of_a_picture_is_seen(host):
    name = file_of(host, "flux_tiny", "fp8")
    probe(host, "ProbeEditHost", function=SINGLE, old="(1 + mod.scale)", new="(1.002 + mod.scale)")
    assert reasons(host, name, host.result(name)) == {
        "double_blocks.0-1": None,
        "single_blocks.0-3": "this ComfyUI's block computes something else",
    }


def test_a_helper_that_changes_after_the_trial_leads_to_a_new_one(host):
    name, size = file_of(host, "h3_tiny"), SAMPLING["h3_tiny"]
    assert_all_fused(host, name, host.result(name, size=size))
    probe(host, "ProbeWrapHost", function="comfy.ops:linear_input_act")
    ours = beside_stock(host, name, size, unchanged)
    assert reasons(host, name, ours)["blocks.0-1"] == "this ComfyUI's block computes something else"


def test_a_pack_that_patches_the_hosts_module(host):
    name = file_of(host, "flux_tiny")
    probe(host, "ProbeWrapHost", function="comfy.ldm.flux.layers:attention")
    ours = beside_stock(host, name, SAMPLING["flux_tiny"], unchanged)
    assert (
        reasons(host, name, ours)["double_blocks.0-1"]
        == "another pack has replaced DoubleStreamBlock's attention"
    )


@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("single_blocks.1", "another pack has replaced its forward"),
        ("single_blocks.1.linear2", "another pack has changed its linear2"),
        ("single_blocks.1.norm.key_norm", "another pack has changed its norm.key_norm"),
    ],
)
def test_a_pack_that_replaces_a_forward(host, path, why):
    name, size = file_of(host, "flux_tiny"), SAMPLING["flux_tiny"]
    before = host.latent(name, size=size)
    ours = beside_stock(
        host, name, size, lambda graph, model: graph.add("ProbeDoubleForward", model=model, path=path)
    )
    assert reasons(host, name, ours) == {
        "double_blocks.0-1": None,
        "single_blocks.0": None,
        "single_blocks.1": why,
        "single_blocks.2-3": None,
    }
    assert error(ours.tensor, before) > 1e-3
    after = host.result(name, size=size)
    assert_all_fused(host, name, after)
    assert_same_bits(after.tensor, before)


@pytest.mark.parametrize(
    ("kind", "why"), [("override", None), ("attn1_output_patch", "it has the patch attn1_output_patch")]
)
def test_the_hosts_hooks_on_attention(host, kind, why):
    name, size = file_of(host, "flux_tiny"), SAMPLING["flux_tiny"]
    ours = beside_stock(
        host, name, size, lambda graph, model: graph.add("ProbeAttentionPatch", model=model, kind=kind)
    )
    assert set(reasons(host, name, ours).values()) == {why}
    assert error(ours.tensor, host.latent(name, size=size)) > host.rounding


def test_easy_cache(host):
    name, size = file_of(host, "flux_tiny"), replace(SAMPLING["flux_tiny"], steps=8)
    settings = {"reuse_threshold": 3.0, "start_percent": 0.0, "end_percent": 1.0, "verbose": False}
    ours = beside_stock(
        host, name, size, lambda graph, model: graph.add("EasyCache", model=model, **settings)
    )
    assert_all_fused(host, name, ours)
    assert error(ours.tensor, host.latent(name, size=size)) > host.rounding, "no step was skipped"


def test_a_patch_that_is_merged_on_each_call_is_left_to_the_hosts_block(host):
    name, loha = file_of(host, "flux_tiny"), write_adapter(host.models, "flux_tiny", "loha")
    ours = host.result(name, loras=[loha], matmul="exact")
    host.assert_matches(ours.tensor, host.stock_latent(name, loras=[loha]))
    assert all("is merged into" in reason for reason in reasons(host, name, ours).values())


def streamed(host, name, size, change=unchanged):
    """A first prompt with nothing resident, and its model's statistics."""
    host.server.free()
    result = host.run(lambda graph: graph.watermark(change(graph, graph.model(name)), 0), size)
    return result, host.entry(name, result)


def assert_streams_as_much(entry, reference):
    """The first step learns the order, and drops what it had copied ahead when it meets the first loop."""
    now, once = (
        [step["ram_bytes"] + step["disk_bytes"] for step in each["steps"]] for each in (entry, reference)
    )
    assert now[-1] == once[-1] > 0
    assert sum(now) <= sum(once) + 2 * entry["staging_bytes"]


@pytest.mark.usefixtures("eight_bits")
@pytest.mark.parametrize(
    ("architecture", "size"),
    [
        ("h3_tiny", {"width": 640, "height": 512}),
        ("wan_tiny", {"width": 288, "height": 256, "cfg": 2.0}),
        ("z_image_tiny", {"width": 400, "height": 384}),
    ],
)
def test_pieces_give_the_same_result_and_stream_no_more(host, architecture, size):
    name, size = file_of(host, architecture, "int8_convrot"), replace(SAMPLING[architecture], **size, steps=3)
    whole, once = streamed(host, name, size)
    probe(host, "ProbeSetNumber", name=".runtime.fused:PIECE_BYTES", value=1)
    counted = ".runtime.layer:PagedLayer.expect_repeats"
    probe(host, "ProbeCountCalls", function=counted)
    in_pieces, now = streamed(host, name, size)
    assert probe(host, "ProbeCountCalls", function=counted).ui("calls")[0] > 0
    assert_all_fused(host, name, in_pieces)
    if host.on_gpu and architecture != "h3_tiny":
        assert_same_bits(in_pieces.tensor, whole.tensor)
    # The libraries' sums depend on the number of rows: torch's on a CPU, and attention's for H3's queries.
    assert error(in_pieces.tensor, whole.tensor) < 1e-2
    assert_streams_as_much(now, once)


@pytest.mark.usefixtures("emptied")
def test_another_packs_chunks_stream_no_more(host):
    name, size = file_of(host, "h3_tiny"), replace(SAMPLING["h3_tiny"], steps=3)
    whole, once = streamed(host, name, size)
    chunked, now = streamed(
        host, name, size, lambda graph, model: graph.add("ProbeChunkedFeedForward", model=model, chunks=4)
    )
    assert reasons(host, name, chunked)["blocks.0-1"] == "another pack has changed its mlp"
    assert error(chunked.tensor, whole.tensor) < host.rounding
    assert_streams_as_much(now, once)


FOLDED = ".nodes.host.blocks.input_act:_fused"


@pytest.fixture
def folded_calls(host, comfy_path):
    """Counts the calls of the host's `linear_input_act` that our layers served."""
    if "def linear_input_act(linear, x, input_act):" not in (comfy_path / "comfy" / "ops.py").read_text():
        pytest.skip("this ComfyUI has no linear_input_act of the form that the test edits")
    probe(host, "ProbeCountCalls", function=FOLDED)
    return lambda: probe(host, "ProbeCountCalls", function=FOLDED).ui("calls")[0]


@pytest.mark.parametrize("architecture", ["h3_tiny", "wan_tiny"])
def test_an_unfused_block_still_folds_its_activation_into_the_layer(host, folded_calls, architecture):
    name, size = file_of(host, architecture), replace(SAMPLING[architecture], steps=3)
    beside_stock(
        host, name, size, lambda graph, model: graph.add("ProbeDoubleForward", model=model, path="blocks.0")
    )
    assert folded_calls() >= size.steps


def test_a_later_host_has_its_norm_and_residual_folded_too(host, folded_calls):
    later = """def linear_input_act(linear, x, input_act, weight, eps, residual, scale):
    return residual + scale * linear(torch.nn.functional.rms_norm(x, weight.shape, weight, eps))
def earlier(linear, x, input_act):"""
    old = "def linear_input_act(linear, x, input_act):"
    probe(host, "ProbeEditHost", function="comfy.ops:linear_input_act", old=old, new=later)
    arguments = '"rms_norm", x.new_full((self[2].in_features,), 0.5), 1e-5, x, x[:, :1]'
    feed_forward = "comfy.ldm.wan.model:WanFeedForward.forward"
    probe(host, "ProbeEditHost", function=feed_forward, old='"gelu_tanh"', new=arguments)
    name, size = file_of(host, "wan_tiny"), SAMPLING["wan_tiny"]
    ours = beside_stock(host, name, size, unchanged)
    assert reasons(host, name, ours) == {"blocks.0-2": "this ComfyUI's block computes something else"}
    assert folded_calls() >= 3 * size.steps


def test_fusing_can_be_turned_off(host, testbed):
    name = file_of(host, "flux_tiny")
    with testbed.server("unfused", env={"PAGED_QUANT_FUSE": "0"}) as server:
        unfused = Host(testbed, server)
        result = unfused.result(name)
        assert reasons(unfused, name, result) == {}
    host.assert_matches(result.tensor, host.stock_latent(name))
