"""The `attention` input: its choices, and that they depend on the prompt alone."""

import json
import uuid
from dataclasses import replace

import pytest
import torch

from paged_quant.harness import SAMPLING, TINY_MODELS, Graph, newest_entry
from paged_quant.tests.host.support import PICTURE, assert_same_bits, error
from paged_quant.tests.host.test_blocks import assert_all_fused, eight_bits, file_of, probe, restored, unfuse  # noqa: F401 (fixtures)

pytestmark = [pytest.mark.comfy, pytest.mark.usefixtures("eight_bits", "short_is_enough")]

FEWEST = 24
# Enough rows that int8 takes the wrong key in some, where a softmax is sharp.
WIDE = replace(PICTURE, width=256, height=192)
PACKAGE = ".nodes.host.attention"
ROUTES = ".quant.attention.routes"
HEAD_LIMIT = ".runtime.attention_check:HEAD_LIMIT"
TOO_LARGE = "its error in int8 was too large"
LAYERS = 6  # in the small Flux models
SINGLE = "single_blocks.{}"


@pytest.fixture
def short_is_enough(host):
    probe(host, "ProbeSetNumber", name=f"{PACKAGE}.kernels:FEWEST_TOKENS", value=FEWEST)


def counter(host, function):
    """Gives the calls since it was last asked. Asking is a prompt, after which the host loads models anew."""
    counts = probe(host, "ProbeCountCalls", function=function).ui("calls")

    def since():
        counts.extend(probe(host, "ProbeCountCalls", function=function).ui("calls"))
        return counts[-1] - counts[-2]

    return since


@pytest.fixture
def checks(host):
    """Counts the checks that wait: one for each item."""
    return counter(host, f"{PACKAGE}.checks:Checks._record")


def rows(name, result):
    ours = [entry for entry in result.ui("vbar_stats")[0]["models"] if entry["owner"] == "paged_quant"]
    return newest_entry({"models": ours}, name)["attention"]


def reasons(name, result):
    """By the layers' names; None for those in int8, dense or sparse."""
    report = rows(name, result)
    assert all(row["kernel"].startswith(("int8", "sparse")) == (row["reason"] is None) for row in report)
    return {row["names"]: row["reason"] for row in report}


ALL_INT8 = {"double_blocks.0-1": None, "single_blocks.0-3": None}


def exact_in(block):
    """The report of a Flux model in which single block 1 or 2 has failed."""
    others = {1: ("0", "2-3"), 2: ("0-1", "3")}[block]
    return {"double_blocks.0-1": None, SINGLE.format(block): TOO_LARGE} | {
        SINGLE.format(n): None for n in others
    }


def troubled(host, name, troubles, size=WIDE, **loader):
    def build(graph):
        inputs = {"troubles": json.dumps(troubles), "nonce": uuid.uuid4().hex}
        return graph.add("ProbeAttentionTrouble", model=graph.model(name, **loader), **inputs)

    return host.run(build, size)


def with_sharp_block(host, block):
    tensors = host.tensors(host.flux_file("fp8"))
    key = f"single_blocks.{block}.norm.query_norm.scale"
    return host.save(tensors | {key: 300 * tensors[key]})


@pytest.mark.parametrize("architecture", TINY_MODELS)
def test_every_family_takes_int8_fused_or_not(host, architecture):
    name = file_of(host, architecture, "fp8")
    size = replace(SAMPLING[architecture], width=192, height=160)
    seen = len(host.server.log())
    exact, fused = (host.result(name, size=size, attention=mode) for mode in ("host", "auto"))
    assert reasons(name, exact) == {"all layers": "attention is host"}
    in_int8 = {row["names"]: row for row in rows(name, fused) if not row["reason"]}
    assert in_int8
    assert all(0 < row["error"] <= row["head_error"] < 0.03 for row in in_int8.values())
    assert all(row["error"] <= row["row_error"] < 0.05 for row in in_int8.values())
    assert all(len(row["layer_errors"]) == row["count"] for row in in_int8.values())
    assert all("fewer than" in row["reason"] for row in rows(name, fused) if row["reason"])
    assert 0 < error(fused.tensor, exact.tensor) < 0.05

    unfuse(host)
    unfused = host.result(name, size=size)
    assert not any(group["fused"] for group in host.entry(name, unfused)["blocks"])
    assert reasons(name, unfused) == reasons(name, fused)
    assert error(unfused.tensor, exact.tensor) < 0.05
    assert not any(words in host.server.log()[seen:] for words in ("check in each layer", "a step again"))


def test_a_unet_takes_int8_where_it_is_asked_for(host):
    name = host.models.model("sdxl_narrow")
    size = replace(PICTURE, steps=1, context_dim=2048, pooled_dim=1280)
    result = host.result(name, size=size, attention="int8")
    assert reasons(name, result)["input_blocks.4.1.transformer_blocks.0-1.attn1"] is None
    assert "fewer than" in reasons(name, result)["input_blocks.4.1.transformer_blocks.0-1.attn2"]
    assert 0 < error(result.tensor, host.latent(name, size=size, attention="host")) < 0.05


@pytest.mark.parametrize(
    ("format", "loader", "why"),
    [
        ("bf16", {}, "do not quantize their inputs"),
        ("fp8", {"matmul": "exact"}, "matmul is exact"),
        ("fp8", {"attention": "exact"}, "attention is exact"),
    ],
)
def test_what_stays_exact_has_the_hosts_bits(host, checks, format, loader, why):
    name = host.flux_file(format)
    result = host.result(name, **loader)
    assert all(why in reason for reason in reasons(name, result).values())
    assert_same_bits(result.tensor, host.latent(name, **loader | {"attention": "host"}))
    assert checks() == 0


def test_host_installs_no_override(host):
    overrides = counter(host, f"{PACKAGE}.override:Override.__init__")
    host.latent(host.flux_file("fp8"), attention="host")
    assert overrides() == 0
    host.latent(host.flux_file("fp8"))
    assert overrides() == PICTURE.steps


def test_every_form_of_call_is_served_or_handed_on(host, checks):
    graph = Graph()
    model = graph.add("ProbeAttentionForms", model=graph.model(host.flux_file("fp8")), tokens=131, nonce="")
    graph.add("ProbeAttentionErrors", after=graph.sample(model, PICTURE), model=model)
    result = host.server.run(graph)
    assert result.ui("holds_an_override") == [False]
    (errors,) = result.ui("errors")
    if host.on_gpu:  # comfy-kitchen's kernel takes it, where that is installed
        assert max(errors.pop("exact: dense mask")) < 0.03
    for form, (checked, settled) in errors.items():
        assert checked == settled, form
        assert checked == 0 if form.startswith("exact") else 1e-3 < checked < 0.03, form


def test_a_layer_that_fails_stays_exact_unless_int8_is_asked_for(host):
    name = with_sharp_block(host, 2)
    seen = len(host.server.log())
    auto, forced = (host.result(name, size=WIDE, attention=mode) for mode in ("auto", "int8"))
    assert reasons(name, auto) == exact_in(2)
    assert reasons(name, forced) == ALL_INT8
    failed = next(row for row in rows(name, auto) if row["reason"])
    assert failed["error"] > 0.03
    assert rows(name, forced)[1]["layer_errors"]["single_blocks.2"] > 0.03
    assert not torch.equal(auto.tensor, forced.tensor)
    assert host.server.log()[seen:].count(f"in 1 layer ({TOO_LARGE})") == 1


def test_where_every_layer_fails_the_bits_are_the_hosts(host):
    name = host.flux_file("fp8")
    probe(host, "ProbeSetNumber", name=HEAD_LIMIT, value=0)
    result = host.result(name)
    assert set(reasons(name, result).values()) == {TOO_LARGE}
    assert_same_bits(result.tensor, host.latent(name, attention="host"))


@pytest.mark.parametrize(
    ("fault", "why"), [("", "was not finite"), ("no launch", "could not run it (no launch)")]
)
def test_a_broken_kernel_is_dropped_even_where_int8_is_asked_for(host, fault, why):
    name = host.flux_file()
    probe(host, "ProbeBreakFunction", function=f"{ROUTES}:_attend_in_codes", error=fault)
    result = host.result(name, attention="int8")
    assert all(why in reason for reason in reasons(name, result).values())
    assert_same_bits(result.tensor, host.latent(name, attention="host"))


def test_a_compiled_model_names_its_layers_and_is_checked_too(host):
    name = with_sharp_block(host, 2)
    backend = "inductor" if host.on_gpu else "cudagraphs"
    result = host.run(
        lambda graph: graph.add("TorchCompileModel", model=graph.model(name), backend=backend), WIDE
    )
    assert reasons(name, result) == exact_in(2)


@pytest.mark.parametrize("steps", [1, 7])
def test_each_run_waits_for_its_first_check_alone(host, checks, steps):
    name, size = host.flux_file("fp8"), replace(PICTURE, steps=steps)
    first, second = (host.result(name, size=size) for _ in range(2))
    assert host.entry(name, first)["id"] == host.entry(name, second)["id"]
    assert_same_bits(second.tensor, first.tensor)
    assert checks() == 2 * LAYERS


@pytest.mark.parametrize("step", [1, 2, 3])
def test_trouble_in_any_one_step_is_caught(host, step):
    name, troubles = host.flux_file("fp8"), [{"what": "sharp", "block": 1, "steps": [step]}]
    assert reasons(name, troubled(host, name, troubles, replace(WIDE, steps=4))) == exact_in(1)


def test_a_verdict_outlives_neither_its_prompt_nor_a_failed_try(host):
    # In f32, a CPU would not show where a result is rounded.
    probe(host, "ProbeSetResult", function="comfy.model_management:should_use_bf16", result="true")
    name, sharp = host.copy_of(host.flux_file("fp8")).name, {"what": "sharp", "block": 1}
    clean, failing = troubled(host, name, []), troubled(host, name, [sharp])
    assert (reasons(name, clean), reasons(name, failing)) == (ALL_INT8, exact_in(1))
    for troubles, expected in (([], clean), ([sharp], failing)):
        for step in (0, 1):
            repeated = troubled(host, name, [*troubles, {"what": "oom", "block": 3, "steps": [step]}])
            assert rows(name, repeated) == rows(name, expected)
            assert_same_bits(repeated.tensor, expected.tensor)
    assert host.server.log().count("repeats the step") >= 4


def test_a_guider_that_the_host_has_cached_is_checked_again(host, checks):
    for _ in range(2):
        graph = Graph()
        model = graph.model(host.flux_file("fp8"))
        latent = graph.add(
            "SamplerCustomAdvanced",
            noise=graph.add("RandomNoise", noise_seed=1),
            guider=graph.add("BasicGuider", model=model, conditioning=graph.conditioning(PICTURE)),
            sampler=graph.add("KSamplerSelect", sampler_name="euler"),
            sigmas=graph.add("BasicScheduler", model=model, scheduler="simple", steps=2, denoise=1.0),
            latent_image=graph.rerun(graph.empty_latent(PICTURE)),
        )
        graph.record(latent)
        host.server.run(graph)
    assert checks() == 2 * LAYERS


def test_items_are_judged_and_served_apart_however_they_are_batched(host, checks):
    name, size = host.flux_file("fp8"), replace(WIDE, cfg=2.0, batch=2)
    troubles, results = [{"what": "sharp", "block": 1, "conds": [1]}], []
    # Batching alone moves an 8-bit picture as much as int8 in one layer does, so exact items are marked.
    for method in ("on_host", "items_on_host"):
        probe(host, "ProbeWrapHost", function=f"{PACKAGE}.calls:Call.{method}")
    for needs_mib, batches in ((100, 1), (1000, 2)):
        probe(host, "ProbeFreeMemory", free_mib=4000, needs_mib=needs_mib)
        in_int8 = counter(host, ".quant.attention.plan:Int8Attention.__call__")
        results.append(troubled(host, name, troubles, size))
        # The patch makes both steps wait, for each of four items but the two that have failed.
        assert checks() == 2 * 4 * LAYERS - 2
        # In the second step, the failed layer still serves the other prompt in int8.
        assert in_int8() == 2 * batches * LAYERS - (batches - 1)
    assert reasons(name, results[0]) == reasons(name, results[1]) == exact_in(1)
    forced = troubled(host, name, troubles, size, attention="int8")
    assert 2 * error(results[0].tensor, results[1].tensor) < error(forced.tensor, results[1].tensor)


def test_a_skipped_block_lends_its_verdict_to_no_other(host, checks):
    name, sharp = host.flux_file("fp8"), {"what": "sharp", "block": 2}
    for block, step, passed_over in ((1, 0, 2), (1, 1, 2), (2, 0, 1)):
        result = troubled(host, name, [sharp, {"what": "skip", "block": block, "steps": [step]}])
        assert reasons(name, result) == exact_in(2)
        assert checks() == 2 * LAYERS - passed_over  # when it is skipped, and once it has failed


def test_replay_follows_the_verdicts(host):
    name, size = host.flux_file("fp8"), replace(PICTURE, steps=10)

    def replayed(graph):
        return graph.add("ReplaySteps", model=graph.model(name))

    def set_limit(limit):
        graph = Graph()
        replayed(graph)  # which keeps the model, and its graphs, in the host's cache
        graph.add("ProbeSetNumber", name=HEAD_LIMIT, value=limit, nonce=uuid.uuid4().hex)
        host.server.run(graph)

    results = []
    for limit in (1, 0, 1):
        set_limit(limit)
        results.append((limit, host.run(replayed, size)))
        assert set(reasons(name, results[-1][1]).values()) == {None if limit else TOO_LARGE}
    entries = [host.entry(name, result) for _, result in results]
    assert len({entry["id"] for entry in entries}) == 1
    if host.on_gpu:
        assert entries[-1]["replay"]["disabled"] is None
        first, second, third = (entry["replay"]["replays"] for entry in entries)
        assert 0 < first < second < third
    for limit, result in results[1:]:
        set_limit(limit)
        assert_same_bits(result.tensor, host.latent(name, size=size))


def small_is_enough_for_cudnn(host):
    probe(host, "ProbeSetNumber", name=f"{ROUTES}:CUDNN_OPERATIONS", value=0)
    probe(host, "ProbeSetNumber", name=f"{ROUTES}:CUDNN_TOKENS", value=FEWEST)


def test_cudnn_steps_aside_where_it_fails(host):
    if host.on_gpu:
        pytest.skip("it is a CPU that cuDNN fails on")
    name, seen = host.flux_file(), len(host.server.log())
    probe(host, "ProbePlanFor", multiprocessors=0, generation=90)
    small_is_enough_for_cudnn(host)

    def run(mode):
        return host.run(
            lambda graph: graph.add(
                "ModelComputeDtype", model=graph.model(name, attention=mode), dtype="bf16"
            )
        )

    result = run("auto")
    assert all(row["kernel"].startswith("ComfyUI's") for row in rows(name, result))
    assert 1 <= host.server.log()[seen:].count("cuDNN failed") <= 2  # once for each kind of block
    assert_same_bits(result.tensor, run("host").tensor)


@pytest.mark.gpu
def test_cudnn_serves_large_exact_calls_on_hopper(host):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper card")
    name = host.flux_file()
    small_is_enough_for_cudnn(host)
    result = host.result(name)
    assert {row["kernel"] for row in rows(name, result)} == {"cuDNN"}
    host.assert_matches(result.tensor, host.latent(name, attention="host"))
    name = host.flux_file("fp8")
    assert set(reasons(name, host.result(name)).values()) == {"cuDNN is faster at this size"}
    assert reasons(name, host.result(name, attention="int8")) == ALL_INT8


@pytest.mark.gpu
def test_kitchens_kernel_serves_where_it_is_preferred(host):
    if not pytest.importorskip("comfy_kitchen").__dict__.get("int8_attention_is_available", bool)():
        pytest.skip("this comfy-kitchen has no int8 attention")
    name = host.flux_file()
    result = host.result(name, attention="int8", kernels="kitchen")
    assert {row["kernel"] for row in rows(name, result)} == {"int8 comfy-kitchen"}
    assert 0 < error(result.tensor, host.latent(name, attention="host", kernels="kitchen")) < 0.05
