"""A paged VAE decodes and encodes as stock's does, also for other packs."""

import pytest

from paged_quant.harness import Graph
from paged_quant.harness.vaes import latent_shape
from paged_quant.tests.host.lab import started
from paged_quant.tests.host.support import error
from paged_quant.tests.host.test_blocks import probe

pytestmark = pytest.mark.comfy

FRAMES = {"flux": 1, "sdxl": 1, "wan21": 9, "wan22": 5, "ltx2": 9, "h3": 5}


@pytest.fixture(scope="module")
def lab(comfy_path, tmp_path_factory):
    """Calls a case of vae_lab.py by name."""
    with started("vae_lab", comfy_path, tmp_path_factory.mktemp("lab")) as call:
        yield call


def tiny(host, family, format="bf16"):
    if not host.models.has(f"vae_{family}_tiny"):
        pytest.skip("this ComfyUI is older than the models of the labs")
    return host.models.model(f"vae_{family}_tiny", format)


def round_trip(host, family, name, **loader):
    """The frames of a random latent, and the latent of those frames."""
    graph = Graph()
    vae = graph.vae(name, **loader)
    latent = graph.random_latent(latent_shape(f"vae_{family}", 96, 64, FRAMES[family]))
    frames = graph.add("VAEDecode", samples=graph.rerun(latent), vae=vae)
    graph.record(frames)
    graph.record(graph.add("VAEEncode", pixels=frames, vae=vae))
    return host.server.run(graph).tensors


def in_f32(host, family, name):
    for kind in ("bf16", "fp16"):
        probe(host, "ProbeSetResult", function=f"comfy.model_management:should_use_{kind}", result="false")
    try:
        host.server.free()
        return round_trip(host, family, name, paged=False)
    finally:
        probe(host, "ProbeRestore")
        host.server.free()


@pytest.mark.parametrize(("family", "format"), [*((name, "bf16") for name in FRAMES), ("h3", "int8_convrot")])
def test_decoding_and_encoding_give_stocks_result(host, family, format):
    name = tiny(host, family, format)
    ours = round_trip(host, family, name)
    entry = host.entry(name)
    stock = round_trip(host, family, name, paged=False)
    assert entry["part"] == "VAE" and len(entry["steps"]) == 2
    assert ours[0].shape == (FRAMES[family], 64, 96, 3) and 0.05 < ours[0].std() < 0.45
    assert 0.1 < ours[1].std() < 10
    if host.on_gpu and format == "bf16":  # In 16 bits, each is a few percent from the true result.
        for value, theirs, right in zip(ours, stock, in_f32(host, family, name), strict=True):
            assert error(value, right) < 1.25 * error(theirs, right)
        return
    for value, reference in zip(ours, stock, strict=True):
        assert error(value, reference) < max(host.rounding, 0.02 if format != "bf16" else 0)


@pytest.mark.parametrize("family", ["sdxl", "wan21", "ltx2", "h3"])
def test_streaming_gives_the_same_bits(lab, family):
    assert lab("streamed_is_resident", family) == [True] * 3


@pytest.mark.parametrize("family", ["flux", "wan21", "h3"])
def test_the_tiled_methods_give_stocks_result(lab, family):
    assert max(lab("tiled", family)) < 1e-4


def test_a_real_lack_of_memory_falls_back_to_stocks_tiles(lab):
    difference, ours, stock = lab("falls_back_to_tiles")
    assert difference < 1e-4 and ours == stock and len(ours) > 1


def test_a_step_that_is_repeated_draws_the_same_noise(lab):
    assert lab("repeated_step_draws_the_same_noise") == [True] * 3


def test_the_host_frees_nothing_for_a_decode_but_does_for_a_pack(lab):
    ours, stock, for_a_pack = lab("room_asked_of_the_host")
    assert ours == 0 and for_a_pack == stock > 0


def test_batches_and_chunks_depend_on_shapes_alone(lab):
    assert lab("batches", 1.5 * 2**30) == [2, 2, 1] and lab("batches", 2**40) == [1] * 5
    assert lab("chunks_of_ltx") == [64 << 20]


@pytest.mark.parametrize("family", ["ltx2", "h3"])
def test_frames_that_are_copied_on_another_thread_arrive(lab, family):
    assert lab("downloaded_beside", family) == [True] * 3


@pytest.mark.parametrize(
    "action",
    [
        *("make_circular", "deep_copy", "copy_the_model", "patch_a_clone", "wrap_in_its_own_patcher"),
        *("write_to_a_weight", "cast_whole", "rebuild_from_its_tensors"),
    ],
)
def test_what_packs_do_to_a_vae(lab, action):
    changed, original, effect = lab("as_a_pack_does", action)
    assert changed < 1e-4 and original < 1e-4 and effect > 1e-2


@pytest.mark.parametrize("family", ["ltx2", "h3"])
def test_a_deep_copy_is_an_ordinary_vae(lab, family):
    assert lab("copied_after_use", family) == [pytest.approx(0, abs=1e-4), False]


def test_a_pack_may_call_the_decoder_itself(lab):
    assert lab("decoder_called_directly") < 1e-4


def test_stock_reads_a_saved_vae(lab):
    assert lab("saved", "wan21", None) == [pytest.approx(0, abs=1e-4), 0]
    # Its last layer is packed too, and there stock would ignore the scales.
    assert lab("saved", "h3", "int8_convrot") == [pytest.approx(0, abs=0.02), 8]


def test_loading_reads_no_weight_and_suits_the_hosts_pager(lab):
    read, size = lab("bytes_read_while_loading")
    assert read < size / 10  # the norms, the biases, and samples that would show an unfinished download
    assert lab("beside_the_hosts_pager")


def test_a_bad_file_is_refused_by_name_and_layer(lab):
    layer = "decoder.mid.block_1.conv1"
    for message in (lab("lacking", layer), lab("misshapen", f"{layer}.weight")):
        assert "flux-0.safetensors" in message and layer in message and "release" in message
    assert "decoder.norm_out" in lab("misshapen", "decoder.norm_out.weight")
    assert "this is a LoRA" in lab("not_a_vae")


def test_a_file_without_an_encoder_decodes(lab):
    decodes, message = lab("without_an_encoder")
    assert decodes and "encoder.conv_in" in message and "the file lacks it" in message


def test_a_tiny_autoencoder_is_left_to_the_host(lab):
    assert lab("tiny_autoencoder") == [
        True,
        False,
        ["it is a tiny autoencoder, with too few weights to page"],
    ]


@pytest.mark.parametrize("family", ["flux", "h3"])
def test_a_vae_that_nothing_holds_is_freed(lab, family):
    assert lab("is_freed", family)


@pytest.mark.parametrize("family", ["flux", "wan21"])
def test_a_decoder_is_one_fused_block_whose_passes_are_known_as_it_loads(lab, family):
    used, unforeseen, (report,) = lab("rehearsed", family)
    assert used > 5 and unforeseen == 0
    assert (report["names"], report["fused"]) == ("decoder", True)


@pytest.mark.parametrize(("family", "by_parts"), [("wan21", False), ("flux", True)])
def test_a_rehearsal_computes_nothing(lab, family, by_parts):
    assert lab("work_of_a_rehearsal", family, by_parts) == []


def test_an_interrupt_ends_a_plan_at_its_next_convolution(lab):
    assert lab("convolutions_after_an_interrupt") == [0, True]


@pytest.mark.parametrize("family", ["sdxl", "wan21", "ltx2"])
def test_strips_leave_no_seams(lab, family):
    assert max(lab("strips_beside_stock", family)) < 2e-5
