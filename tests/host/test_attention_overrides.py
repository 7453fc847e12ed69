"""Who decides the attention: the loader's input, a flag, another node or pack, or the file."""

import pytest
import torch

from paged_quant.harness import Graph, PromptError
from paged_quant.tests.host.support import assert_same_bits, marker
from paged_quant.tests.host.test_attention import ALL_INT8, PACKAGE, reasons, short_is_enough  # noqa: F401 (a fixture)
from paged_quant.tests.host.test_blocks import assert_all_fused, eight_bits, probe, restored  # noqa: F401 (fixtures)

pytestmark = [pytest.mark.comfy, pytest.mark.usefixtures("eight_bits", "short_is_enough")]


def test_another_nodes_override_outranks_every_mode(host):
    name = host.flux_file("fp8")

    def run(mode):
        return host.run(
            lambda graph: graph.add(
                "ProbeAttentionPatch", model=graph.model(name, attention=mode), kind="override"
            )
        )

    expected = run("host").tensor
    for result in map(run, ("auto", "int8")):
        assert reasons(name, result) == {"all layers": "another node has chosen the attention"}
        assert_same_bits(result.tensor, expected)


def test_a_flag_outranks_auto_but_not_a_choice_on_the_loader(host):
    name = host.flux_file("fp8")
    probe(host, "ProbeSetFlag", name="use_split_cross_attention")
    why = "ComfyUI was started with --use-split-cross-attention"
    assert reasons(name, host.result(name)) == {"all layers": why}
    assert reasons(name, host.result(name, attention="int8")) == ALL_INT8


def test_a_wrong_value_from_a_link_is_refused(host):
    graph = Graph()
    graph.stats(
        graph.model(host.flux_file(), attention=graph.rerun(graph.add("PrimitiveString", value="sage")))
    )
    with pytest.raises(PromptError, match=r"attention is 'sage'\. Choose one of: auto, exact"):
        host.server.run(graph)


def test_a_pack_that_replaces_the_hosts_function_outranks_auto(host):
    name = host.flux_file("fp8")
    probe(host, "ProbeWrapHost", function="comfy.ldm.modules.attention:optimized_attention")
    assert reasons(name, host.result(name)) == {"all layers": "another pack has replaced ComfyUI's attention"}


@pytest.mark.parametrize("chosen", [True, False])
def test_a_choice_that_a_newer_host_obeys_outranks_auto(host, chosen):
    name = host.copy_of(host.flux_file("fp8")).name
    inputs = {"path": "single_blocks.1", "chosen": chosen}
    result = host.run(lambda graph: graph.add("ProbeFileChoice", model=graph.model(name), **inputs))
    why = {"all layers": "the file or a LoRA has chosen the attention"}
    assert reasons(name, result) == (why if chosen else ALL_INT8)
    assert_all_fused(host, name, result)


CHOICES = {
    "single_blocks.1.comfy_attention.config": marker(attention="comfy_kitchen_int8"),
    "single_blocks.2.comfy_attention.config": marker(attention="comfy_kitchen_sol", tau=1.0),
    "single_blocks.3.comfy_attention.config": torch.tensor(list(b"{no json"), dtype=torch.uint8),
}


def test_the_files_choice_outranks_auto(host):
    name = host.save(host.tensors(host.flux_file()) | CHOICES)
    seen = len(host.server.log())
    found = reasons(name, host.result(name))
    assert found.pop("single_blocks.1") is None
    assert found.keys() == {"double_blocks.0-1", "single_blocks.0", "single_blocks.2-3"}
    assert all("the file chooses" in reason for reason in found.values())
    assert "the comfy_attention.config of single_blocks.3 is not a JSON" in host.server.log()[seen:]
    assert "has no place for" not in host.server.log()[seen:]
    assert reasons(name, host.result(name, attention="int8")) == ALL_INT8


@pytest.mark.parametrize(
    ("node", "inputs"),
    [("ModelSave", {}), ("SaveQuantizedModel", {"format": "float8_e4m3fn", "skip_layers": ""})],
)
def test_the_files_choice_survives_saving(host, node, inputs):
    name = host.save(host.tensors(host.flux_file()) | CHOICES)
    saved = host.saved_by(
        lambda graph, prefix: graph.add(node, model=graph.model(name), filename_prefix=prefix, **inputs)
    )
    tensors = {
        key.removeprefix("model.diffusion_model."): value for key, value in host.tensors(saved).items()
    }
    for key, config in CHOICES.items():
        assert tensors[key].dtype is torch.uint8
        assert torch.equal(tensors[key], config)
    assert reasons(saved, host.result(saved))["single_blocks.1"] is None
