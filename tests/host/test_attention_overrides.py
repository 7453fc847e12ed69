"""Who decides the attention: the loader's input, a flag, another node or pack, or the file."""

from dataclasses import replace

import pytest
import torch

from paged_quant.harness import SAMPLING, Graph, PromptError
from paged_quant.tests.host.support import assert_same_bits, error, marker
from paged_quant.tests.host.test_attention import (
    ALL_INT8,
    LAYERS,
    PACKAGE,
    WIDE,
    counter,
    exact_in,
    reasons,
    rows,
    short_is_enough,  # noqa: F401 (a fixture)
    with_sharp_block,
)
from paged_quant.tests.host.test_blocks import assert_all_fused, eight_bits, faults, file_of, probe, restored  # noqa: F401 (fixtures)

pytestmark = [pytest.mark.comfy, pytest.mark.usefixtures("eight_bits", "short_is_enough")]

INT8 = "comfy_kitchen_int8"
BY_A_NODE = "another node has chosen the attention"
NEVER, ALWAYS = 0.0, 1e6


@pytest.fixture
def has_backends(host):
    if not host.server.get("/object_info/ModelAttentionBackend"):
        pytest.skip("this ComfyUI has no ModelAttentionBackend")


def tuned(host, name, function=None, below=None, size=WIDE, **loader):
    """With a node that names a function, and then one that has a kernel of its own below a sigma."""

    def build(graph):
        model = graph.model(name, **loader)
        model = graph.add("ProbeAttentionBackend", model=model, function=function) if function else model
        return model if below is None else graph.add("ProbeSparseAttention", model=model, below=below)

    return host.run(build, size)


@pytest.mark.usefixtures("has_backends")
def test_a_node_that_asks_for_int8_gets_ours_with_its_check_and_its_watch(host):
    name, waits = with_sharp_block(host, 2), counter(host, f"{PACKAGE}.checks:Checks._record")
    asked = tuned(host, name, INT8)
    assert (reasons(name, asked), faults(name, asked), waits()) == (exact_in(2), {}, LAYERS)
    assert_same_bits(asked.tensor, tuned(host, name).tensor)
    floats = host.flux_file()
    assert reasons(floats, tuned(host, floats, INT8, attention="exact")) == ALL_INT8


@pytest.mark.usefixtures("has_backends")
@pytest.mark.parametrize("mode", ["auto", "int8"])
def test_a_node_that_asks_for_exact_attention_gets_it(host, mode):
    name = host.flux_file("fp8")

    def run(mode):
        backend = {"attention": "pytorch attention"}
        return host.run(
            lambda g: g.add("ModelAttentionBackend", model=g.model(name, attention=mode), **backend)
        )

    result = run(mode)
    assert set(reasons(name, result).values()) == {"another node asks for exact attention"}
    assert faults(name, result) == {}
    assert_same_bits(result.tensor, run("host").tensor)


@pytest.mark.gpu
@pytest.mark.usefixtures("has_backends")
def test_the_hosts_node_for_kitchens_int8_is_served_by_ours(host):
    name, backend = host.flux_file(), {"attention": "comfy kitchen attention"}
    result = host.run(lambda graph: graph.add("ModelAttentionBackend", model=graph.model(name), **backend))
    assert {row["kernel"] for row in rows(name, result)} <= {"int8 mma", "int8 wgmma"}
    assert_same_bits(result.tensor, host.latent(name, attention="int8"))


@pytest.mark.usefixtures("has_backends")
@pytest.mark.parametrize("node", [{"function": "extension"}, {"below": ALWAYS}], ids=["backend", "override"])
def test_another_nodes_kernel_outranks_every_mode_and_the_blocks_stay_fused(host, node):
    name = host.flux_file()
    stock = tuned(host, name, **node, paged=False).tensor
    for mode in ("auto", "int8"):
        result = tuned(host, name, **node, attention=mode)
        assert set(reasons(name, result).values()) == {BY_A_NODE}
        assert_all_fused(host, name, result)
        assert error(result.tensor, stock) < host.rounding < error(host.latent(name, size=WIDE), stock)


@pytest.mark.usefixtures("has_backends")
@pytest.mark.parametrize("function", [None, INT8])
def test_the_steps_that_a_sparse_node_hands_back_are_ours_and_go_in_pieces(host, function):
    name, size = file_of(host, "h3_tiny", "fp8"), replace(SAMPLING["h3_tiny"], width=640, height=512, steps=2)
    probe(host, "ProbeSetNumber", name=".runtime.fusing.products:PIECE_BYTES", value=1)
    in_pieces = counter(host, f"{PACKAGE}.deferred:_Pieces.in_int8")
    dense = tuned(host, name, function, NEVER, size)
    assert (reasons(name, dense)["blocks.0-1.attn"], faults(name, dense), in_pieces()) == (None, {}, 4)
    assert_same_bits(dense.tensor, tuned(host, name, size=size).tensor)
    mixed = tuned(host, name, function, 0.999, size)
    assert [row["reason"] for row in rows(name, mixed) if row["names"] == "blocks.0-1.attn"] in (
        [None, BY_A_NODE],
        [BY_A_NODE, None],
    )
    assert_all_fused(host, name, mixed)


def test_a_flag_for_exact_attention_outranks_auto_and_a_habit_is_told_its_cost(host):
    name = host.flux_file("fp8")
    probe(host, "ProbeSetFlag", name="use_pytorch_cross_attention")
    (row,) = rows(name, host.result(name))
    assert row["reason"] == "ComfyUI was started with --use-pytorch-cross-attention"
    assert "times as long" in row["advice"] and "set attention to int8" in row["advice"]
    assert reasons(name, host.result(name, attention="int8")) == ALL_INT8
    floats = host.flux_file()  # whose attention would be exact anyway
    assert rows(floats, host.result(floats))[0]["advice"] is None


@pytest.mark.usefixtures("has_backends")
def test_the_flag_for_int8_gets_ours(host):
    name = host.flux_file()
    probe(host, "ProbeSetFlag", name="use_ck_attention")
    assert reasons(name, host.result(name)) == ALL_INT8
    assert set(reasons(name, host.result(name, attention="exact")).values()) == {"attention is exact"}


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


@pytest.mark.usefixtures("has_backends")
@pytest.mark.parametrize(
    ("function", "why"),
    [
        (INT8, None),
        ("pytorch", "the file or a LoRA asks for exact attention"),
        ("extension", "the file or a LoRA has chosen the attention"),
        ("", None),
    ],
)
def test_a_choice_that_a_newer_host_keeps_in_a_module_is_served(host, function, why):
    name = host.copy_of(host.flux_file("fp8")).name
    inputs = {"path": "single_blocks.1", "function": function}
    result = host.run(lambda graph: graph.add("ProbeFileChoice", model=graph.model(name), **inputs))
    found = reasons(name, result)
    if function:
        assert found.pop("single_blocks.1") == why
        assert len(found) == 3 and all("asks for no int8 here" in reason for reason in found.values())
    else:
        assert found == ALL_INT8
    assert_all_fused(host, name, result)


@pytest.mark.usefixtures("has_backends")
def test_a_dense_step_of_a_sparse_node_does_not_go_to_the_files_sparse_kernel(host):
    name = host.copy_of(host.flux_file("fp8")).name

    def build(graph):
        model = graph.add(
            "ProbeFileChoice", model=graph.model(name), path="single_blocks.1", function="extension"
        )
        return graph.add("ProbeSparseAttention", model=model, below=NEVER)

    assert all("asks for no int8 here" in reason for reason in reasons(name, host.run(build)).values())


CHOICES = {
    "single_blocks.1.comfy_attention.config": marker(attention="comfy_kitchen_int8"),
    "single_blocks.2.comfy_attention.config": marker(attention="comfy_kitchen_sol", tau=1.0),
    "single_blocks.3.comfy_attention.config": torch.tensor(list(b"{no json"), dtype=torch.uint8),
}


def test_the_files_choice_outranks_auto(host):
    name = host.save(host.tensors(host.flux_file()) | CHOICES)
    seen = len(host.server.log())
    found = reasons(name, host.result(name))
    assert found.pop("single_blocks.1") is found.pop("single_blocks.2") is None
    assert found.keys() == {"double_blocks.0-1", "single_blocks.0", "single_blocks.3"}
    assert all("asks for no int8 here" in reason for reason in found.values())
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
