"""A model's kernels are known, and compiled, before they are called."""

import shutil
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
def test_a_plan_asks_for_every_pass_before_it_runs(call, name, format):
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
    (header, planned, _), later = call("asked_for", "flux_tiny", format)
    assert any("gemm_sm80" in source for source in planned) and set(planned) <= set(header)
    assert any("attention_sm80" in source for source in header)
    assert later == [[], planned, []]


def test_a_vae_is_rehearsed_once_whichever_file_holds_it(call):
    assert call("rehearsals", ["flux", "flux", "wan21", "flux", "wan21"]) == [True, False, True, False, False]


@pytest.mark.usefixtures("restored")
def test_the_encoders_loader_begins_on_the_model_whose_loader_comes_later(host):
    name = host.copy_of(host.flux_file("fp8")).name
    shutil.copyfile(host.path(name), host.models.root / "text_encoders" / name)  # which ends the prompt there
    probe(host, "ProbeSetResult", function=".nodes.host.load.compiling:_has_a_card", result="true")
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


@pytest.mark.gpu
def test_the_bits_with_an_empty_cache_are_those_of_a_full_one(testbed, tmp_path):
    files = {name: testbed.models.model(name, "fp8") for name in PICTURES if testbed.models.has(name)}
    env, latents = {"PAGED_QUANT_CACHE": str(tmp_path)}, {}
    for cache in ("empty", "full"):
        with testbed.server(f"{cache}-cache", env=env) as server:
            graph = Graph()
            graph.plan_for(0, 86)
            server.run(graph)
            for name, file in files.items():
                graph, size = Graph(), replace(SAMPLING[name], width=768, height=768)
                graph.record(graph.sample(graph.model(file, attention="int8"), size))
                latent = server.run(graph).tensor
                assert_same_bits(latent, latents.setdefault(name, latent))
