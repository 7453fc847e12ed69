"""A model's kernels are known, and compiled, before its first step asks for them."""

import shutil
import uuid
from dataclasses import replace

import pytest

from paged_quant.harness import SAMPLING, TINY_MODELS, Graph, PromptError
from paged_quant.tests.host import lab
from paged_quant.tests.host.support import assert_same_bits
from paged_quant.tests.host.test_attention import counter
from paged_quant.tests.host.test_blocks import probe, restored  # noqa: F401 (a fixture)

pytestmark = pytest.mark.comfy
PICTURES = ("flux_tiny", "flux2_tiny", "z_image_tiny", "krea2_tiny", "qwen_image_tiny")


@pytest.fixture(scope="module")
def call(comfy_path, tmp_path_factory):
    with lab.started("foresight_lab", comfy_path, tmp_path_factory.mktemp("foresight")) as call:
        yield call


@pytest.mark.parametrize("format", ["float8_e4m3fn", "int8_convrot"])
@pytest.mark.parametrize("name", TINY_MODELS)
def test_the_rehearsal_finds_every_pass_of_a_real_run(call, name, format):
    found = call("passes_of", name, format)
    assert found["used"] and [each for each in found["used"] if each not in found["foreseen"]] == []
    assert len(found["foreseen"]) <= 2 * len(found["used"])


@pytest.mark.parametrize("format", ["float8_e4m3fn", None])
@pytest.mark.parametrize("name", ["flux_tiny", "wan_tiny"])
def test_the_header_tells_the_type_that_a_model_computes_in(call, name, format):
    guess, true = call("dtypes_of", name, format)
    assert guess == true != "torch.float32"


@pytest.mark.parametrize("format", ["float8_e4m3fn", "int8_convrot"])
def test_the_header_tells_the_plans_kernels_and_a_later_start_looks_for_none(call, format):
    (header, planned, expected), later = call("asked_for", "flux_tiny", format)
    assert any("gemm_sm80" in source for source in planned) and set(planned) <= set(header)
    assert any("attention_sm80" in source for source in header)
    assert {"prepare", "rope", "attention_rows", "project"} <= set(expected)
    assert later == [[], planned, []]


@pytest.mark.usefixtures("restored")
def test_the_encoders_loader_begins_on_the_model_whose_loader_comes_later(host):
    name = host.copy_of(host.flux_file("fp8")).name
    shutil.copyfile(host.path(name), host.models.root / "text_encoders" / name)  # which ends the prompt there
    probe(
        host,
        "ProbeEditHost",
        function=".nodes.host.load.compiling:begin",
        old="if not describe",
        new="if 0 and describe",
    )
    guessed, loaded = (
        counter(host, ".nodes.host.load.compiling:_dtype_of"),
        counter(host, ".nodes.host.load.loading:load_model"),
    )
    graph = Graph()
    positive = graph.encode(graph.clip(name, type="flux"), "a kite")
    model = graph.rerun(graph.model(name))  # The host would run a loader first that is so close to an output.
    graph.record(graph.sample(model, SAMPLING["flux_tiny"], positive))
    for headers in (1, 0):
        with pytest.raises(PromptError, match="LoadQuantizedCLIP"):
            host.server.run(graph)
        assert (guessed(), loaded()) == (headers, 0)


def compiled(server, graph, after):
    graph.add("ProbeCompiled", after=after, nonce=uuid.uuid4().hex)
    result = server.run(graph)
    return set(result.ui("compiled")), result


@pytest.mark.gpu
def test_no_step_compiles_and_the_bits_are_those_of_a_full_cache(testbed, tmp_path):
    files = {name: testbed.models.model(name, "fp8") for name in PICTURES if testbed.models.has(name)}
    env, latents = {"PAGED_QUANT_CACHE": str(tmp_path)}, {}
    for cache in ("empty", "full"):
        with testbed.server(f"{cache}-cache", env=env) as server:
            graph = Graph()
            graph.plan_for(0, 86)
            server.run(graph)
            for name, file in files.items():
                graph = Graph()
                ahead, _ = compiled(server, graph, graph.model(file, attention="int8"))
                graph, size = Graph(), replace(SAMPLING[name], width=768, height=768)
                latent = graph.sample(graph.model(file, attention="int8"), size)
                graph.record(latent)
                used, result = compiled(server, graph, latent)
                assert_same_bits(result.tensor, latents.setdefault(name, result.tensor))
                assert cache == "full" or not used - ahead, (name, used - ahead)
            assert cache == "full" or any("attention_rows" in source for source in ahead)
