"""Fused blocks give the host's result, whoever has changed them, or step aside and say why."""

import uuid
from dataclasses import replace

import pytest

from paged_quant.harness import SAMPLING, TINY_MODELS, Graph, newest_entry, write_adapter
from paged_quant.tests.host.support import Host, assert_same_bits, error

pytestmark = pytest.mark.comfy

ADA = 89
READS_MEMORY = "an extension of another pack reads its tensors without telling torch"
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


def unfuse(host):
    probe(host, "ProbeSetResult", function=".nodes.host.blocks.fusion:_obstacle", result='"the test says so"')


def groups(name, result):
    ours = [entry for entry in result.ui("vbar_stats")[0]["models"] if entry["owner"] == "paged_quant"]
    return newest_entry({"models": ours}, name)["blocks"]


def faults(name, result):
    """By the blocks' names: why they are not fused, or what cuts their traces."""
    found = {group["names"]: group["reason"] or group["breaks"] for group in groups(name, result)}
    return {names: fault for names, fault in found.items() if fault}


def assert_all_fused(host, name, result):
    assert groups(name, result) and all(group["fused"] for group in groups(name, result))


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
    result = beside_stock(host, name, size, unchanged)
    # A cycle would hold a block's tensors until the collector runs, which under replay ends the process.
    host.run(lambda graph: graph.add("ProbeNoGarbage", model=graph.model(name)), size)
    assert_all_fused(host, name, result)
    assert faults(name, result) == {}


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
    ("function", "old", "new"),
    [
        (SINGLE, "(1 + mod.scale)", "(1.3 + mod.scale)"),
        ("comfy.ldm.flux.layers:apply_mod", "tensor * m_mult", "tensor * m_mult * 2"),
        (SINGLE, "return x", "return x * (1 + ('sigmas' in {**transformer_options}))"),
        (SINGLE, "return x", "return x / 2 if transformer_options['block_index'] % 2 else x"),
    ],
)
def test_a_changed_host_stays_fused_and_gives_its_own_picture(host, function, old, new):
    name, size = file_of(host, "flux_tiny"), SAMPLING["flux_tiny"]
    before = host.latent(name, size=size)
    probe(host, "ProbeEditHost", function=function, old=old, new=new)
    ours = beside_stock(host, name, size, unchanged)
    assert error(ours.tensor, before) > 2 * host.rounding
    assert faults(name, ours) == {}

    probe(host, "ProbeRestore")
    assert_same_bits(host.latent(name, size=size), before)


def test_a_new_guard_against_fp16s_overflows_is_kept(host):
    tensors, size = host.tensors(file_of(host, "wan_tiny")), replace(SAMPLING["wan_tiny"], steps=1)
    tensors["blocks.0.ffn.2.bias"][3], tensors["blocks.0.modulation"][0, 5, 3] = 6e4, 4
    name, guarded = host.save(tensors), {"old": "return x", "new": "return x.clamp(-65504, 65504)"}
    probe(host, "ProbeEditHost", function="comfy.ldm.wan.model:WanAttentionBlock.forward", **guarded)
    ours, stock = (
        host.run(
            lambda g, paged=paged: g.add("ModelComputeDtype", model=g.model(name, paged=paged), dtype="fp16"),
            size,
        )
        for paged in (True, False)
    )
    assert error(ours.tensor, stock.tensor) < 2e-2 and faults(name, ours) == {}


@pytest.mark.parametrize(
    ("architecture", "function"),
    [("h3_tiny", "comfy.ops:linear_input_act"), ("flux_tiny", "comfy.ldm.flux.layers:attention")],
)
def test_a_pack_that_wraps_a_function_of_the_hosts(host, architecture, function):
    name, size = file_of(host, architecture), SAMPLING[architecture]
    before = host.latent(name, size=size)
    probe(host, "ProbeWrapHost", function=function)
    ours = beside_stock(host, name, size, unchanged)
    assert error(ours.tensor, before) > host.rounding and faults(name, ours) == {}


@pytest.mark.parametrize(
    "path", ["single_blocks.1", "single_blocks.1.linear2", "single_blocks.1.norm.key_norm"]
)
def test_a_pack_that_replaces_a_forward(host, path):
    name, size = file_of(host, "flux_tiny"), SAMPLING["flux_tiny"]
    before = host.latent(name, size=size)
    ours = beside_stock(
        host, name, size, lambda graph, model: graph.add("ProbeDoubleForward", model=model, path=path)
    )
    assert error(ours.tensor, before) > 1e-3 and faults(name, ours) == {}
    assert_same_bits(host.latent(name, size=size), before)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("sort", {"single_blocks.1": ["`sort` in probe_nodes's sorting"]}),
        ("extension", {"single_blocks.0-3": READS_MEMORY}),
        ("late", {"single_blocks.0-3": READS_MEMORY}),
        ("compiled", {"single_blocks.0-3": "a part of it is compiled by torch.compile"}),
    ],
)
def test_code_that_cannot_be_put_off_runs_and_is_named(host, kind, expected):
    name, size = file_of(host, "flux_tiny"), SAMPLING["flux_tiny"]
    before = host.latent(name, size=size)

    def change(graph, model):
        return graph.add("ProbeAwkwardForward", model=model, path="single_blocks.1.linear2", kind=kind)

    ours = beside_stock(host, name, size, change)
    assert error(ours.tensor, before) > 1e-3
    assert faults(name, ours) == expected
    after = host.result(name, size=size)
    assert faults(name, after) == {}
    assert_same_bits(after.tensor, before)


@pytest.mark.parametrize("kind", ["override", "attn1_output_patch"])
def test_the_hosts_hooks_on_attention(host, kind):
    name, size = file_of(host, "flux_tiny"), SAMPLING["flux_tiny"]
    ours = beside_stock(
        host, name, size, lambda graph, model: graph.add("ProbeAttentionPatch", model=model, kind=kind)
    )
    assert_all_fused(host, name, ours)
    assert error(ours.tensor, host.latent(name, size=size)) > host.rounding


@pytest.mark.parametrize("kind", ["lora", "loha"])
def test_a_bypass_lora_is_a_side_branch_where_it_is_a_plain_one(host, kind):
    name, size = file_of(host, "wan_tiny"), SAMPLING["wan_tiny"]
    first, last = (write_adapter(host.models, "wan_tiny", kind, seed=seed) for seed in (1, 0))

    def bypass(graph, model):
        # In ComfyUI, a second bypass takes the place of the first.
        for lora in (first, last):
            model = graph.add("LoraLoaderBypassModelOnly", model=model, lora_name=lora, strength_model=0.8)
        return model

    before = host.latent(name, size=size)
    ours = beside_stock(host, name, size, bypass)
    assert_all_fused(host, name, ours)
    assert error(ours.tensor, before) > 2 * host.rounding
    if kind == "lora":
        assert_same_bits(ours.tensor, host.latent(name, size=size, loras=[(last, 0.8)]))
    assert_same_bits(host.latent(name, size=size), before)


def test_easy_cache(host):
    name, size = file_of(host, "flux_tiny"), replace(SAMPLING["flux_tiny"], steps=8)
    settings = {"reuse_threshold": 3.0, "start_percent": 0.0, "end_percent": 1.0, "verbose": False}
    ours = beside_stock(
        host, name, size, lambda graph, model: graph.add("EasyCache", model=model, **settings)
    )
    assert_all_fused(host, name, ours)
    assert error(ours.tensor, host.latent(name, size=size)) > host.rounding, "no step was skipped"


def test_a_patch_that_is_merged_on_each_call_cuts_the_trace(host):
    name, loha = file_of(host, "flux_tiny"), write_adapter(host.models, "flux_tiny", "loha")
    ours = host.result(name, loras=[loha], matmul="exact")
    host.assert_matches(ours.tensor, host.stock_latent(name, loras=[loha]))
    assert faults(name, ours)["single_blocks.0-3"] == ["a layer that is patched on each call"]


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
    probe(host, "ProbeSetNumber", name=".runtime.fusing.products:PIECE_BYTES", value=1)
    counted = ".runtime.fusing.products:Product.of_piece"
    probe(host, "ProbeCountCalls", function=counted)
    in_pieces, now = streamed(host, name, size)
    assert probe(host, "ProbeCountCalls", function=counted).ui("calls")[0] > 0
    assert_all_fused(host, name, in_pieces)
    if host.on_gpu and architecture != "h3_tiny":
        assert_same_bits(in_pieces.tensor, whole.tensor)
    # The libraries' sums depend on the number of rows: torch's on a CPU, and cuBLAS's in H3's last layer.
    assert error(in_pieces.tensor, whole.tensor) < 1e-2
    assert_streams_as_much(now, once)


@pytest.mark.usefixtures("emptied")
def test_another_packs_chunks_stream_no_more(host):
    name, size = file_of(host, "h3_tiny"), replace(SAMPLING["h3_tiny"], steps=3)
    whole, once = streamed(host, name, size)
    chunked, now = streamed(
        host, name, size, lambda graph, model: graph.add("ProbeChunkedFeedForward", model=model, chunks=4)
    )
    assert faults(name, chunked) == {}
    assert error(chunked.tensor, whole.tensor) < host.rounding
    assert_streams_as_much(now, once)


def test_fusing_can_be_turned_off(host, testbed):
    name = file_of(host, "flux_tiny")
    with testbed.server("unfused", env={"PAGED_QUANT_FUSE": "0"}) as server:
        unfused = Host(testbed, server)
        result = unfused.result(name)
        assert groups(name, result) == []
    host.assert_matches(result.tensor, host.stock_latent(name))
