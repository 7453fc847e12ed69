"""`attention=sparse`, and requests for the host's sparse kernel: which steps, calls and tokens are sparse."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch

from paged_quant.harness import SAMPLING, Graph
from paged_quant.tests.host.support import PICTURE, assert_same_bits, error, marker
from paged_quant.tests.host.test_attention import LAYERS, PACKAGE, counter, rows, short_is_enough  # noqa: F401 (fixtures)
from paged_quant.tests.host.test_blocks import eight_bits, faults, file_of, probe, restored, unfuse  # noqa: F401 (fixtures)

pytestmark = [pytest.mark.comfy, pytest.mark.usefixtures("eight_bits", "short_is_enough")]

# Twelve blocks of 64 tokens, and the text. The first of its steps is dense.
LARGE = replace(PICTURE, width=512, height=384, steps=3)
CLIP = replace(SAMPLING["h3_tiny"], width=640, height=512, steps=3)
ALL = {"double_blocks.0-1", "single_blocks.0-3"}
SOL = "comfy_kitchen_sol"


@pytest.fixture
def long_enough(host):
    probe(host, "ProbeSetNumber", name=f"{PACKAGE}.sparse:FEWEST_TOKENS", value=512)


def sparse_rows(name, result):
    found = {row["names"]: row for row in rows(name, result) if row["density"] is not None}
    assert all(row["kernel"].startswith("sparse") and not row["reason"] for row in found.values())
    return found


def densities(name, result):
    return {key: value for row in rows(name, result) for key, value in row["layer_densities"].items()}


def with_sigmas(host, build, sigmas, size=LARGE):
    graph = Graph()
    latent = graph.add(
        "SamplerCustom",
        add_noise=True,
        noise_seed=1,
        sampler=graph.add("KSamplerSelect", sampler_name="euler"),
        sigmas=graph.add("ManualSigmas", sigmas=", ".join(map(str, sigmas))),
        **graph._sampler_inputs(build(graph), size, None, None, None),
    )
    graph.record(graph.stats(latent))
    return host.server.run(graph)


def asked(host, build, size):
    """The sparsity of each call that is sparse: [tau, exact keys, first dense query, last + 1]."""
    probe(host, "ProbeSparsities")
    host.run(build, size)
    return probe(host, "ProbeSparsities").ui("sparsities")


@pytest.mark.usefixtures("long_enough")
@pytest.mark.parametrize("architecture", ["flux_tiny", "z_image_tiny", "wan_tiny", "ltx_tiny", "h3_tiny"])
def test_a_family_is_sparse_fused_or_not(host, architecture):
    name, side = (
        file_of(host, architecture, "int8_convrot"),
        640 if architecture in ("ltx_tiny", "h3_tiny") else 400,
    )
    size, seen = replace(SAMPLING[architecture], width=side, height=side, steps=3), len(host.server.log())
    dense, fused = (host.result(name, size=size, attention=mode) for mode in ("auto", "sparse"))
    found = sparse_rows(name, fused)
    assert found and not sparse_rows(name, dense) and faults(name, fused) == faults(name, dense)
    for row in found.values():
        assert len(row["layer_densities"]) == len(row["layer_errors"]) == row["count"]
        assert 0.1 < min(row["layer_densities"].values()) <= row["density"] < 1 and row["error"] > 0
    # The dense step has rows of its own, with the verdicts that auto has.
    kinds = [
        {(row["names"], row["kernel"], row["reason"]) for row in rows(name, each)} for each in (dense, fused)
    ]
    assert kinds[0] < kinds[1]
    assert all(row["error"] < 0.03 for row in rows(name, fused) if row["kernel"].startswith("int8"))
    assert 0 < error(fused.tensor, dense.tensor) < 0.5
    log = host.server.log()[seen:]
    assert log.count("(density ") == 1 and "a step again" not in log

    unfuse(host)
    unfused = host.result(name, size=size, attention="sparse")
    assert densities(name, unfused) == pytest.approx(densities(name, fused), abs=0.05)


@pytest.mark.usefixtures("long_enough")
def test_text_and_sound_stay_dense_where_they_are_in_the_sequence(host):
    def of(architecture, size):
        name = file_of(host, architecture, "fp8")
        (sparsity,) = asked(host, lambda graph: graph.model(name, attention="sparse"), replace(size, steps=2))
        return sparsity

    assert of("flux_tiny", LARGE) == [1.3, LARGE.tokens, 0, LARGE.tokens]
    assert of("wan_tiny", replace(SAMPLING["wan_tiny"], width=384, height=256)) == [1.3, 0, 0, 0]
    _, prefix, *audio = of("h3_tiny", CLIP)
    assert audio == [CLIP.tokens, prefix] and CLIP.tokens < prefix < 64


@pytest.mark.usefixtures("long_enough")
@pytest.mark.parametrize(("shift", "is_sparse"), [(3.0, True), (1.0, False)])
def test_the_first_fifth_of_the_runs_own_schedule_is_dense(host, shift, is_sparse):
    """With a shift of 3, that fifth ends at a sigma of 0.92, and without one at 0.8."""
    name = host.flux_file("fp8")

    def shifted(mode, graph):
        return graph.add("ModelSamplingAuraFlow", model=graph.model(name, attention=mode), shift=shift)

    dense, result = (with_sigmas(host, partial(shifted, mode), (1, 0.85, 0)) for mode in ("auto", "sparse"))
    assert sparse_rows(name, result).keys() == (ALL if is_sparse else set())
    assert torch.equal(result.tensor, dense.tensor) != is_sparse
    assert ("first fifth" in rows(name, result)[0].get("why_dense", "")) != is_sparse


@pytest.mark.parametrize(("format", "loader"), [("fp8", {}), ("bf16", {}), ("fp8", {"matmul": "exact"})])
def test_a_short_picture_has_autos_bits_and_a_long_one_is_sparse_in_any_model(host, format, loader):
    name, size = host.flux_file(format), replace(LARGE, steps=2)
    short = host.result(name, size=size, attention="sparse", **loader)
    assert rows(name, short)[0]["why_dense"] == "the longest has fewer than 12288 tokens"
    assert_same_bits(short.tensor, host.latent(name, size=size, **loader))
    probe(host, "ProbeSetNumber", name=f"{PACKAGE}.sparse:FEWEST_TOKENS", value=512)
    long = host.result(name, size=size, attention="sparse", **loader)
    assert sparse_rows(name, long).keys() == ALL and "why_dense" not in rows(name, long)[0]


@pytest.mark.usefixtures("long_enough")
def test_only_the_first_step_of_each_kind_waits_and_the_watch_measures_what_it_would(host):
    name, size = host.flux_file("fp8"), replace(LARGE, steps=4)
    checks = counter(host, f"{PACKAGE}.checks:Checks._record")
    watched = host.result(name, size=size, attention="sparse")
    assert checks() == 2 * LAYERS
    probe(
        host, "ProbeSetResult", function=".nodes.host.step.repeats:_in_options", result='"the test says so"'
    )
    waited = host.result(name, size=size, attention="sparse")
    assert checks() == size.steps * LAYERS
    assert_same_bits(waited.tensor, watched.tensor)
    for own, other in zip(rows(name, waited), rows(name, watched), strict=True):
        # The watch sums in f64 on the device, in another order than the CPU.
        errors = {key: pytest.approx(other[key], rel=1e-12) for key in ("error", "head_error", "row_error")}
        assert own == other | errors


@pytest.mark.usefixtures("long_enough")
def test_the_bits_are_the_same_at_any_watermark_and_under_replay(host):
    name = host.flux_file("fp8")
    # It goes back to dense steps, as a sampler that restarts does.
    sigmas = 1, 0.99, 0.98, 0.97, 0.7, 0.6, 0.5, 0.4, 0.98, 0.3, 0

    def run(change):
        return with_sigmas(host, lambda graph: change(graph, graph.model(name, attention="sparse")), sigmas)

    def replayed(graph, model):
        return graph.add("ReplaySteps", model=model)

    expected = run(lambda _, model: model)
    # A second run meets the graphs of the first.
    for change in (lambda graph, model: graph.watermark(model, 0), *[replayed] * (1 + host.on_gpu)):
        result = run(change)
        assert_same_bits(result.tensor, expected.tensor)
        assert rows(name, result) == rows(name, expected)
    if host.on_gpu:
        replay = host.entry(name, result)["replay"]
        assert replay["disabled"] is None and replay["replays"] >= 4


@pytest.mark.usefixtures("long_enough")
def test_each_item_has_its_own_density_however_they_are_batched(host):
    name, size, found = host.flux_file("int8_convrot"), replace(LARGE, cfg=2.0), []
    for needs_mib in (100, 1000):
        probe(host, "ProbeFreeMemory", free_mib=2000, needs_mib=needs_mib)
        found.append(densities(name, host.result(name, size=size, attention="sparse")))
    assert len(found[0]) == LAYERS and found[0] == pytest.approx(found[1], abs=0.02)


@pytest.mark.usefixtures("long_enough")
def test_a_long_clip_goes_in_pieces_with_the_same_bits(host):
    probe(host, "ProbeSetNumber", name=".runtime.fusing.products:PIECE_BYTES", value=1)
    name, blocks = file_of(host, "h3_tiny", "fp8"), 2
    functions = "deferred:_Pieces.in_int8", "deferred:_Pieces.exact", "override:Override._by_verdicts"
    made, made_again, whole = (counter(host, f"{PACKAGE}.{function}") for function in functions)
    in_pieces = host.result(name, size=CLIP, attention="sparse")
    assert (made(), made_again(), whole()) == (blocks * CLIP.steps, 0, 0)
    probe(host, "ProbeSetResult", function=f"{PACKAGE}.override:Override.attend_in_pieces", result="null")
    at_once = host.result(name, size=CLIP, attention="sparse")
    assert_same_bits(at_once.tensor, in_pieces.tensor)
    assert densities(name, at_once) == densities(name, in_pieces) != {}


@pytest.mark.usefixtures("long_enough")
@pytest.mark.parametrize("from_call", [0, LAYERS], ids=["at its first check", "in the watch"])
def test_a_sparse_result_that_is_not_finite_is_computed_again_exactly(host, from_call):
    name, seen = host.flux_file("fp8"), len(host.server.log())
    probe(host, "ProbeSpoilSparse", from_call=from_call)
    result = host.result(name, size=LARGE, attention="sparse")
    assert result.tensor.isfinite().all()
    assert {row["reason"] for row in rows(name, result)} == {None, "its sparse result was not finite"}
    assert {row["names"] for row in rows(name, result) if row["kernel"].startswith("int8")} == ALL
    assert host.server.log()[seen:].count("a step again") == bool(from_call)


@pytest.mark.usefixtures("long_enough")
def test_a_node_that_names_a_kernel_has_the_dense_calls_and_one_with_its_own_code_has_all(host):
    host.skip_before_0_33("no node names a function")
    name, size = host.flux_file("fp8"), replace(LARGE, steps=2)

    def under(node, **inputs):
        return host.run(
            lambda graph: graph.add(node, model=graph.model(name, attention="sparse"), **inputs), size
        )

    for function, why in (("pytorch", "asks for exact"), ("extension", "has chosen")):
        result = under("ProbeAttentionBackend", function=function)
        assert sparse_rows(name, result).keys() == ALL
        assert {row["names"] for row in rows(name, result) if why in (row["reason"] or "")} == ALL
    result = under("ProbeSparseAttention", below=0.0)
    assert not sparse_rows(name, result) and "another node" in rows(name, result)[0]["why_dense"]


def listed(*choices):
    return torch.tensor(list(json.dumps(choices).encode()), dtype=torch.uint8)


def test_a_files_request_is_sparse_in_every_step_with_its_tau_and_no_dense_tokens(host):
    int8, size = {"attention": "comfy_kitchen_int8"}, replace(LARGE, steps=1)
    choices = {
        "double_blocks.0": marker(attention=SOL),
        "double_blocks.1": listed({"attention": "unknown"}, {"attention": SOL, "tau": 0.5}, int8),
        "single_blocks.0": listed(int8, {"attention": SOL}),
        "single_blocks.1": listed({"attention": SOL, "tau": "auto"}, int8),
        "single_blocks.2": marker(attention=SOL, tau=2, sinks=["text"]),
    }
    tensors = {f"{layer}.comfy_attention.config": choice for layer, choice in choices.items()}
    name = host.save(host.tensors(host.flux_file()) | tensors)
    result = host.result(name, size=size)
    kernels = {row["names"]: row["reason"] or row["kernel"].split()[0] for row in rows(name, result)}
    assert "asks for no int8 here" in kernels.pop("single_blocks.2-3")
    assert kernels == {"double_blocks.0-1": "sparse", "single_blocks.0-1": "int8"}
    assert asked(host, lambda graph: graph.model(name), size) == [[0.5, 0, 0, 0], [1.0, 0, 0, 0]]
    for loader in ({"attention": "int8"}, {"attention": "exact"}, {"matmul": "exact"}):
        assert not sparse_rows(name, host.result(name, size=size, **loader))


def test_a_newer_hosts_sparse_function_gets_our_kernel_where_that_applies(host):
    name, size = host.copy_of(host.flux_file("fp8")).name, replace(LARGE, steps=1)

    def choosing(settings, graph):
        inputs = {"path": "single_blocks.1", "function": json.dumps(settings)}
        return graph.add("ProbeFileChoice", model=graph.model(name), **inputs)

    def kernel(settings):
        result = host.run(partial(choosing, settings), size)
        return next(row["kernel"] for row in rows(name, result) if row["names"] == "single_blocks.1")

    assert asked(host, partial(choosing, {"tau": 0.7}), size) == [[0.7, 0, 0, 0]]
    assert kernel({}).startswith("sparse")
    assert kernel({"tau": 0.7, "sinks": ["text"]}) == f"ComfyUI's {SOL}"
    probe(host, "ProbeSetNumber", name=f"{PACKAGE}.kernels:FEWEST_TOKENS", value=1024)
    assert kernel({"tau": 0.7}) == f"ComfyUI's {SOL}"


@pytest.mark.usefixtures("long_enough")
def test_a_compiled_model_is_sparse_after_dense_steps_that_are_left_to_the_host(host):
    """ComfyUI's node has torch check nothing in the options, so a dense step's graph could serve them all."""
    host.skip_before_0_33("no node names a function")
    name = host.flux_file("fp8")

    def compiled(graph):
        model = graph.model(name, attention="sparse", matmul="exact")
        # The host's function for a CPU breaks the graph, and torch then checks the options after all.
        model = graph.add("ProbeAttentionBackend", model=model, function="pytorch")
        return graph.add("TorchCompileModel", model=model, backend="cudagraphs")

    probe(host, "ProbeResetCompiler")
    assert sparse_rows(name, with_sigmas(host, compiled, (1, 0.5, 0))).keys() == ALL
