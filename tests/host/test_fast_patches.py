"""Under `matmul=auto` no patch unfuses a block, errs more than stock, or depends on what ran before."""

import contextlib
from dataclasses import replace

import pytest

from paged_quant import quant
from paged_quant.harness import Graph
from paged_quant.tests.aimdo.turns import until
from paged_quant.tests.host.support import PICTURE, assert_same_bits, error
from paged_quant.tests.host.test_blocks import probe

pytestmark = pytest.mark.comfy

SIZE = replace(PICTURE, steps=1)
# Flux embeds 1000 times this, in its own type. The default's 3500 is 3504 in bf16, which is another picture.
GUIDANCE = 4.0
STACKS = {
    "dora": [("dora", 1.0)],
    "dora_by_columns": [("dora_by_columns", 1.0)],
    "doras_and_loras": [("lora", 0.5), ("dora_slices", 0.7), ("dora_by_columns", -0.4), ("qkv_slices", 1.0)],
    "lokr": [("lokr", 1.0)],
    "loha": [("loha", 1.0)],
    "oft": [("oft", 1.0)],
    "diff_under_lora": [("diff", 1.0), ("lora", 1.0)],
    "merge": [("merge", 0.7)],
}


@pytest.fixture(scope="module")
def decoded(shared_host):
    """Stock's result on these is the exact one for the quantized file."""

    def copy_of(format):
        entries = quant.open_checkpoint(shared_host.path(shared_host.flux_file(format))).entries
        floats = {key: quant.packed.as_floats(entry) for key, entry in entries.items()}
        return shared_host.save({k: t.bfloat16() if shared_host.on_gpu else t for k, t in floats.items()})

    return {format: copy_of(format) for format in ("bf16", "int8_convrot", "fp8")}


def run(host, name, stack, paged=True, watermark=-1, dtype=None, unload=False):
    graph = Graph()
    model = graph.model(name, paged=paged)
    if not paged and ("oft", 1.0) in stack:  # under dynamic VRAM, stock leaves an OFT out
        model = graph.add("ProbeWithoutDynamicVRAM", model=model)
    if dtype:
        model = graph.add("ModelComputeDtype", model=model, dtype=dtype)
    for seed, (kind, strength) in enumerate(stack):
        if kind == "merge":
            other = graph.model(host.flux_file(seed=1), paged=paged)
            model = graph.add("ModelMergeSimple", model1=model, model2=other, ratio=strength)
        else:
            model = graph.lora(model, host.adapter(kind, seed), strength)
    positive = graph.add("FluxGuidance", conditioning=graph.conditioning(SIZE), guidance=GUIDANCE)
    model = graph.watermark(model, watermark) if paged else model
    latent = graph.sample(model, SIZE, positive)
    graph.record(graph.stats(graph.add("ProbeUnloadModels", latent=latent) if unload else latent))
    return host.server.run(graph)


def reasons(host, name, result):
    return {group["reason"] for group in entry(host, name, result)["blocks"]}


def entry(host, name, result):
    models = result.ui("vbar_stats")[0]["models"]
    return max((m for m in models if (m["owner"], m["name"]) == ("paged_quant", name)), key=lambda m: m["id"])


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("format", ["bf16", "int8_convrot", "fp8"])
def test_a_patch_stays_fused_and_errs_no_more_than_stocks(host, decoded, format, stack):
    host.skip_unless_stock_reads(format)
    name, patches = host.flux_file(format), STACKS[stack]
    plain, ours = run(host, name, []).tensor, run(host, name, patches)
    assert reasons(host, name, ours) == {None}
    assert_same_bits(run(host, name, patches, watermark=0).tensor, ours.tensor)
    assert_same_bits(run(host, name, []).tensor, plain)
    assert_same_bits(run(host, host.copy_of(name).name, patches).tensor, ours.tensor)

    # In bf16, stock would be its own reference for a float file, and its error would count as ours.
    exact = run(host, decoded[format], patches, paged=False, dtype="fp32").tensor
    mine, stocks = error(ours.tensor, exact), error(run(host, name, patches, paged=False).tensor, exact)
    print(f"{format} {stack}: ours {mine:.3%}, stock's {stocks:.3%}, unpatched {error(plain, exact):.3%}")
    assert mine < max(stocks, host.rounding) < error(plain, exact)


def test_a_dora_by_rows_on_int8_moves_no_page_and_is_exact(host, decoded):
    name = host.copy_of(host.flux_file("int8_convrot")).name
    stack = [("lora", 0.5), ("dora_slices", 0.7), ("dora", -0.4), ("qkv_slices", 1.0)]
    plain, patched = run(host, name, []), run(host, name, stack)
    assert entry(host, name, patched)["bytes_loaded"] == entry(host, name, plain)["bytes_loaded"]
    floor = error(plain.tensor, run(host, decoded["int8_convrot"], [], paged=False).tensor)
    exact = run(host, decoded["int8_convrot"], stack, paged=False).tensor
    assert error(patched.tensor, exact) < 1.5 * floor + host.rounding


def merges_done(host):
    return host.server.log().count("merging patches into")


def test_a_merge_outlasts_an_unloading_and_a_loras_strength(host):
    name, before = host.copy_of(host.flux_file("fp8")).name, merges_done(host)
    first = run(host, name, [("loha", 1.0), ("lora", 1.0)])
    weaker = run(host, name, [("loha", 1.0), ("lora", 0.5)], unload=True)
    assert entry(host, name, weaker)["bytes_loaded"] == entry(host, name, first)["bytes_loaded"]
    assert entry(host, name, first)["merged_bytes"] > entry(host, name, first)["total_bytes"] / 2
    again = run(host, name, [("loha", 1.0), ("lora", 1.0)])
    assert_same_bits(again.tensor, first.tensor)
    assert entry(host, name, again)["bytes_loaded"] > entry(host, name, first)["bytes_loaded"]
    assert merges_done(host) == before + 1
    assert entry(host, name, run(host, name, []))["merged_bytes"] == 0


@pytest.mark.parametrize("is_listed", [True, False], ids=["loaded", "unloaded"])
def test_free_gives_a_merges_ram_back_and_the_next_prompt_has_the_same_bits(host, is_listed):
    def now():
        return next(model for model in host.server.stats()["models"] if model["name"] == name)

    name, before = host.copy_of(host.flux_file("fp8")).name, merges_done(host)
    first = run(host, name, STACKS["loha"], unload=not is_listed)
    host.server.post("/free", {"unload_models": True})
    until(lambda: now()["layout"] > entry(host, name, first)["layout"])  # its pager has let go of them
    assert now()["merged_bytes"] == 0
    assert_same_bits(run(host, name, STACKS["loha"]).tensor, first.tensor)
    assert merges_done(host) == before + 2


@pytest.mark.parametrize("kind", ["dora", "loha", "diff"])
def test_a_hook_that_comes_and_goes_merges_nothing_again(host, kind):
    name, size = host.flux_file("fp8"), replace(PICTURE, cfg=2.0)

    def latent(strength):
        graph = Graph()
        model, positive = graph.lora(graph.model(name), host.adapter("loha", 1)), graph.conditioning(size)
        hooks = graph.add("CreateHookLoraModelOnly", lora_name=host.adapter(kind), strength_model=strength)
        inputs = {"cond_NEW": positive, "strength": 1.0, "set_cond_area": "default", "hooks": hooks}
        graph.record(graph.sample(model, size, graph.add("ConditioningSetProperties", **inputs)))
        return host.server.run(graph).tensor

    idle, before = latent(1e-9), merges_done(host)
    assert error(latent(1.0), idle) > 0.05
    assert merges_done(host) == before


@pytest.mark.parametrize("matmul", ["auto", "exact"])
def test_a_merge_that_runs_out_of_memory_is_repeated_and_not_left_out(host, matmul):
    name, loha = host.flux_file("fp8"), host.adapter("loha")

    def build(graph):
        return graph.add(
            "ProbeOutOfMemoryInAdapters", model=graph.lora(graph.model(name, matmul=matmul), loha)
        )

    assert_same_bits(host.run(build, SIZE).tensor, host.latent(name, loras=[loha], size=SIZE, matmul=matmul))


@contextlib.contextmanager
def host_edited(host, function, old, new):
    forget = {"function": ".nodes.host.patch.dora:_measures_rows_first"}
    probe(host, "ProbeEditHost", function=function, old=old, new=new)
    probe(host, "ProbeClearCache", **forget)
    try:
        yield
    finally:
        probe(host, "ProbeRestore")
        probe(host, "ProbeClearCache", **forget)


def test_without_the_ram_for_a_merge_it_runs_on_each_call_and_says_so(host, decoded):
    name, stack = host.copy_of(host.flux_file("fp8")).name, STACKS["loha"]
    probe(host, "ProbeSetNumber", name=".runtime.merged_store:_SHARE_OF_RAM", value=0)
    try:
        result = run(host, name, stack)
    finally:
        probe(host, "ProbeRestore")
    assert entry(host, name, result)["merged_bytes"] == 0
    assert any(name in line and "too much here" in line for line in host.server.log().splitlines())
    host.assert_matches(result.tensor, run(host, decoded["fp8"], stack, paged=False).tensor)


@pytest.mark.parametrize(
    ("old", "new", "is_merged"),
    [
        ("weight.reshape(weight.shape[0], -1)", "weight_calc.flatten(1)", False),
        ("*= alpha", "*= 2 * alpha", True),
    ],
)
def test_a_dora_follows_a_host_that_computes_it_otherwise(host, decoded, old, new, is_merged):
    name, stack = host.copy_of(host.flux_file("int8_convrot")).name, [("dora", 1.0), ("lora", 0.5)]
    as_it_was = run(host, decoded["int8_convrot"], stack, paged=False).tensor
    with host_edited(host, "comfy.weight_adapter.lora:weight_decompose", old, new):
        ours = run(host, name, stack)
        exact = run(host, host.copy_of(decoded["int8_convrot"]).name, stack, paged=False).tensor
    assert bool(entry(host, name, ours)["merged_bytes"]) == is_merged
    assert error(ours.tensor, exact) < error(as_it_was, exact) / 2
