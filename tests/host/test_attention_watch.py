"""Trouble that trained weights bring is caught in whichever rows and step it lies, and leaves no trace."""

from dataclasses import replace

import pytest

from paged_quant.harness import SAMPLING, Graph
from paged_quant.tests.host.planted import planted
from paged_quant.tests.host.support import assert_same_bits, error
from paged_quant.tests.host.test_attention import (
    LAYERS,
    PACKAGE,
    TOO_LARGE,
    WIDE,
    counter,
    exact_in,
    reasons,
    rows,
    short_is_enough,  # noqa: F401 (a fixture)
    troubled,
)
from paged_quant.tests.host.test_blocks import file_of, probe, restored, unfuse  # noqa: F401 (a fixture)

pytestmark = [pytest.mark.comfy, pytest.mark.usefixtures("short_is_enough", "floats_take_int8")]

SIGMAS = 1, 0.75, 0.5, 0.25, 0
FIRST, SECOND, LAST, NEVER = 1.125, 0.875, 0.375, 0.125
OBSTACLE = ".nodes.host.step.repeats:Repeats.obstacle"
AGAIN = "does a step again"


@pytest.fixture
def floats_take_int8(host):
    """With float matmuls, all that parts two results is their attention."""
    function = f"{PACKAGE}.policy:_quantizes_inputs"
    probe(host, "ProbeSetResult", function=function, result="true")


def always_wait(host):
    probe(host, "ProbeSetResult", function=OBSTACLE, result='"the test says so"')


def file_with(host, architecture, trouble, edge):
    return host.save(planted(architecture, host.tensors(file_of(host, architecture)), trouble, edge))


def run(host, name, architecture, change=lambda graph, model: model, sigmas=SIGMAS, cfg=1.0, **loader):
    """The result, and how many steps were done again."""
    side = (640, 512) if architecture == "h3_tiny" else (384, 256)
    size = replace(SAMPLING[architecture], width=side[0], height=side[1], tokens=6)
    graph, seen = Graph(), len(host.server.log())
    latent = graph.add(
        "SamplerCustom",
        model=change(graph, graph.model(name, **loader)),
        add_noise=True,
        noise_seed=1,
        cfg=cfg,
        positive=graph.conditioning(size),
        negative=graph.conditioning(size, seed=1),
        sampler=graph.add("KSamplerSelect", sampler_name="euler"),
        sigmas=graph.add("ManualSigmas", sigmas=", ".join(map(str, sigmas))),
        latent_image=graph.rerun(graph.empty_latent(size)),
    )
    graph.record(graph.stats(latent))
    return host.server.run(graph), host.server.log()[seen:].count(AGAIN)


def failed(name, result):
    return [names for names, reason in reasons(name, result).items() if reason == TOO_LARGE]


def go(host, way):
    if way == "unfused":
        unfuse(host)
    elif way == "in pieces":
        probe(host, "ProbeSetNumber", name=".runtime.fusing.products:PIECE_BYTES", value=1)


FIRST_BLOCK = {
    "flux_tiny": "double_blocks.0",
    "qwen_image_tiny": "transformer_blocks.0.attn",
    "krea2_tiny": "blocks.0.attn",
    "h3_tiny": "blocks.0.attn",
}
WAYS = [(architecture, way) for architecture in list(FIRST_BLOCK)[1:] for way in ("fused", "unfused")]
WAYS.append(("h3_tiny", "in pieces"))


@pytest.mark.parametrize(("trouble", "edge"), [("sink", FIRST), ("sink", SECOND), ("few rows", LAST)])
@pytest.mark.parametrize(("architecture", "way"), WAYS)
def test_trouble_is_caught_in_the_step_that_it_begins(host, architecture, way, trouble, edge):
    if trouble == "few rows":
        trouble = "audio" if architecture == "h3_tiny" else "text"
    go(host, way)
    name = file_with(host, architecture, trouble, edge)
    result, repeats = run(host, name, architecture)
    assert failed(name, result) == [FIRST_BLOCK[architecture]]
    assert {group["fused"] for group in host.entry(name, result)["blocks"]} == {way != "unfused"}
    assert repeats == (edge != FIRST and way != "in pieces")
    if repeats:
        always_wait(host)
        waited, repeats = run(host, name, architecture)
        assert_same_bits(result.tensor, waited.tensor)
        assert (failed(name, waited), repeats) == (failed(name, result), 0)


@pytest.mark.parametrize(("architecture", "way"), WAYS)
def test_the_same_weights_without_their_trouble_stay_in_int8(host, architecture, way):
    go(host, way)
    name = file_with(host, architecture, "sink", NEVER)
    result, repeats = run(host, name, architecture)
    assert (failed(name, result), repeats) == ([], 0)
    assert any(row["kernel"].startswith("int8") for row in rows(name, result))


def test_a_clip_in_pieces_looks_again_only_for_rows_unlike_its_sample(host):
    go(host, "in pieces")
    second_passes = counter(host, f"{PACKAGE}.deferred:_Pieces.exact")
    name = file_with(host, "h3_tiny", "audio", LAST)
    once, _ = run(host, name, "h3_tiny", sigmas=(0.5, 0.25, 0))
    assert (failed(name, once), second_passes()) == (["blocks.0.attn"], 0)
    # Now any row that is quieter or louder than its sample counts as unlike it.
    probe(host, "ProbeSetNumber", name=".runtime.attention_sample:_UNLIKE", value=1)
    twice, _ = run(host, name, "h3_tiny", sigmas=(0.5, 0.25, 0))
    assert failed(name, twice) == ["blocks.0.attn"] and second_passes() > 0
    assert_same_bits(twice.tensor, once.tensor)


def test_a_step_that_is_done_again_is_near_exact_where_int8_is_not(host):
    name = file_with(host, "flux_tiny", "sink", LAST)
    tensors = host.tensors(name)
    # Attention then outweighs the residual, so the next norm brings its quiet rows back up.
    tensors["double_blocks.0.img_mod.lin.bias"][512:768] += 300
    name = host.save(tensors)
    auto, forced, exact = (
        run(host, name, "flux_tiny", sigmas=(0.4, 0.37, 0), attention=mode)[0].tensor
        for mode in ("auto", "int8", "exact")
    )
    assert 3 * error(auto, exact) < error(forced, exact)


def test_a_watched_step_waits_in_no_layer_and_reports_what_it_saw(host):
    name = file_with(host, "flux_tiny", "sink", LAST)
    waits, looks = (counter(host, f"{PACKAGE}.checks:{each}") for each in ("Checks._record", "compare"))
    result, repeats = run(host, name, "flux_tiny", attention="int8")
    assert (waits(), looks(), repeats) == (LAYERS, 4 * LAYERS, 0)
    assert rows(name, result)[0]["row_error"] > 0.15


def test_a_cache_never_learns_of_a_bad_result(host):
    """EasyCache would answer a repeat from the result that it had just been given."""
    name = file_with(host, "flux_tiny", "sink", SECOND)
    sigmas = 1, 0.75, 0.74, 0.73, 0.72, 0.3, 0

    def cached(graph, model):
        inputs = {"reuse_threshold": 0.2, "start_percent": 0.0, "end_percent": 1.0, "verbose": False}
        return graph.add("EasyCache", model=model, **inputs)

    seen, waits = len(host.server.log()), counter(host, f"{PACKAGE}.checks:Checks._record")
    result, repeats = run(host, name, "flux_tiny", cached, sigmas)
    assert (failed(name, result), repeats) == (["double_blocks.0"], 0)
    assert 2 * LAYERS <= waits() < 6 * (LAYERS - 1), "it skips some steps"
    assert host.server.log()[seen:].count("another node wraps the model") == 1
    always_wait(host)
    assert_same_bits(result.tensor, run(host, name, "flux_tiny", cached, sigmas)[0].tensor)


@pytest.mark.parametrize(
    ("node", "inputs", "why"),
    [
        ("ProbeAttentionPatch", {"kind": "attn1_output_patch"}, "has given the model patches"),
        ("ProbeDoubleForward", {"path": "final_layer"}, "has changed a LastLayer"),
        ("ProbeWrapHost", {"function": "comfy.ldm.flux.model:Flux.forward_orig"}, "changed the class Flux"),
        (
            "ProbeEditHost",
            {
                "function": "comfy.ldm.flux.model:Flux.forward_orig",
                "old": "patches = ",
                "new": "self.kept = [img]; patches = ",
            },
            "keeps state between steps",
        ),
    ],
)
def test_code_that_may_keep_state_is_never_run_twice(host, node, inputs, why):
    name, seen = file_with(host, "flux_tiny", "sink", LAST), len(host.server.log())
    if "function" in inputs:
        probe(host, node, **inputs)
        result, repeats = run(host, name, "flux_tiny")
    else:
        result, repeats = run(
            host, name, "flux_tiny", lambda graph, model: graph.add(node, model=model, **inputs)
        )
    assert (failed(name, result), repeats) == (["double_blocks.0"], 0)
    assert why in host.server.log()[seen:]


def test_a_model_that_writes_to_its_inputs_gets_them_afresh(host):
    name = file_with(host, "flux_tiny", "sink", LAST)
    edit = {"old": "sigma = t", "new": "sigma = t; x.mul_(0.5)"}
    probe(host, "ProbeEditHost", function="comfy.model_base:BaseModel._apply_model", **edit)
    result, repeats = run(host, name, "flux_tiny")
    assert repeats == 1
    always_wait(host)
    assert_same_bits(result.tensor, run(host, name, "flux_tiny")[0].tensor)


def test_a_repeat_has_the_same_bits_at_any_watermark_and_under_replay(host):
    name = file_with(host, "flux_tiny", "text", LAST)
    sigmas = 1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.25, 0.2, 0

    def replayed(graph, model):
        return graph.add("ReplaySteps", model=model)

    expected, repeats = run(host, name, "flux_tiny", sigmas=sigmas, cfg=2.0)
    assert failed(name, expected) == ["double_blocks.0"] and repeats
    for change in (lambda graph, model: graph.watermark(model, 0), replayed):
        result, own_repeats = run(host, name, "flux_tiny", change, sigmas, cfg=2.0)
        assert_same_bits(result.tensor, expected.tensor)
        assert (rows(name, result), own_repeats) == (rows(name, expected), repeats)
    if host.on_gpu:  # so it was a replayed step that found the trouble
        replay = host.entry(name, result)["replay"]
        assert replay["disabled"] is None and replay["replays"] >= 3


def test_a_repeat_for_one_item_or_for_lack_of_memory_sways_no_other_verdict(host):
    name, size = host.flux_file(), replace(WIDE, cfg=2.0, steps=3)
    sharp = {"what": "sharp", "block": 1, "conds": [1], "steps": [1]}
    waited = troubled(host, name, [sharp], size)
    assert reasons(name, waited) == exact_in(1)
    # The patch that makes the trouble keeps nothing that matters, so its step can be repeated after all.
    probe(host, "ProbeSetResult", function=".nodes.host.step.repeats:_in_options", result="null")
    for troubles in ([sharp], [sharp, {"what": "oom", "block": 3, "steps": [1]}]):
        seen = len(host.server.log())
        result = troubled(host, name, troubles, size)
        assert host.server.log()[seen:].count(AGAIN) == 1
        assert_same_bits(result.tensor, waited.tensor)
        assert reasons(name, result) == exact_in(1)
