"""What SaveQuantizedModel and InspectCheckpoint report is true of the disk."""

import re
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch

from paged_quant import quant
from paged_quant.quant.files.write.conversion import format_bytes

pytestmark = pytest.mark.comfy


@pytest.fixture
def save(harness, cpu_server, models):
    def save(prefix, source=None, format="float8_e4m3fn", skip_layers="double_blocks"):
        graph = harness.Graph()
        model = source(graph) if source else graph.model(models.model("flux_tiny"))
        graph.add(
            "SaveQuantizedModel", model=model, format=format, filename_prefix=prefix, skip_layers=skip_layers
        )
        (report,) = cpu_server.run(graph).ui("text")
        return Path(report.removeprefix("Wrote ").partition(": ")[0]), report

    return save


def test_a_saved_file_is_written_again_only_once_it_is_gone(save):
    path, report = save("again/model")
    summary, _, gap, heading, first_row, *_ = report.splitlines()
    assert path.name in summary and (gap, heading.split()) == ("", ["Error", "Layer"])
    assert "%  single_blocks.0" in first_row
    for _ in range(2):
        assert save("again/model")[0] == path and list(path.parent.iterdir()) == [path]
        path.unlink()
        assert save("again/model")[0].is_file()


@pytest.mark.parametrize(("prefix", "folder"), [("", "."), (" . ", "."), ("unnamed/", "unnamed")])
def test_a_prefix_that_names_no_file_gets_a_visible_name(cpu_server, save, prefix, folder):
    path, _ = save(prefix)
    assert path.is_file() and path.parent == cpu_server.output_folder / folder
    assert path.name.startswith("quantized_0")


def test_the_report_says_whether_a_loader_lists_the_file_and_a_date_is_filled_in(cpu_server, save):
    days = [time.strftime("%Y-%m-%d_%y")]
    path, report = save("diffusion_models/%date:yyyy-MM-dd_yy%/m")
    assert path.parent.name in (*days, time.strftime("%Y-%m-%d_%y"))
    name = re.search(r"The loaders list it as (\S+),", report)[1]
    assert (
        name in cpu_server.get("/object_info/UNETLoader")["UNETLoader"]["input"]["required"]["unet_name"][0]
    )
    path.unlink()
    assert "No diffusion model loader looks in that folder" in save("elsewhere/m")[1]


def test_the_source_is_reported_with_the_size_that_it_has(save, models):
    pytest.importorskip("gguf")
    models.draft("flux_tiny", "q4_0")()
    source = models.path("flux_tiny", "q4_0")
    _, report = save("sizes/m", lambda graph: graph.model(source.name), skip_layers="")
    assert f", from {format_bytes(source.stat().st_size)}. " in report and "were quantized already" in report


@pytest.mark.parametrize("paged", [True, False], ids=["our loader", "the stock loader"])
@pytest.mark.parametrize(
    ("source", "format"), [("int8_convrot",) * 2, ("fp8", "float8_e4m3fn"), ("nvfp4",) * 2]
)
def test_a_layer_that_is_in_the_format_keeps_its_values(save, models, paged, source, format):
    name = models.model("flux_tiny", source)
    path, report = save("kept/m", lambda graph: graph.model(name, paged=paged), format, skip_layers="")
    before, after = (quant.open_checkpoint(each).entries for each in (models.path("flux_tiny", source), path))
    packed = [key for key, entry in before.items() if isinstance(entry, quant.PackedWeight)]
    assert packed and f"Its layers were in {format} already" in report
    for key in packed:
        assert after[key].dequantize(torch.float32).equal(before[key].dequantize(torch.float32)), key


def without(key):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if name != key}


@pytest.mark.parametrize(
    ("architecture", "change"),
    [
        ("flux_tiny", dict),
        ("flux_tiny", without("double_blocks.1.img_mlp.0.weight")),
        ("flux_tiny", lambda tensors: tensors | {"double_blocks.1.img_mlp.0.weight": torch.ones(64, 32)}),
        ("flux_tiny", lambda tensors: {"a.weight": torch.ones(4, 4)}),
        ("clip_l", dict),
        ("clip_l", without("text_model.encoder.layers.3.mlp.fc1.weight")),
    ],
    ids=["good", "missing tensor", "wrong shape", "no model", "good encoder", "encoder's missing tensor"],
)
def test_inspect_says_what_the_loader_says_and_pages_nothing(harness, server, models, architecture, change):
    good = models.path(architecture).with_name(models.model(architecture))
    path = good if change is dict else good.with_name("changed.safetensors")
    if change is not dict:
        tensors = change(safetensors.torch.load_file(good))
        path.unlink(missing_ok=True)
        safetensors.torch.save_file(tensors, path)
    prompt = {"1": {"class_type": "InspectCheckpoint", "inputs": {"file": f"{path.parent.name}/{path.name}"}}}
    (report,) = server.run(prompt).ui("text")
    assert server.stats()["models"] == [] and "Dialect: " in report

    graph = harness.Graph()
    graph.stats(
        graph.clip(path.name, type="stable_diffusion") if "clip" in architecture else graph.model(path.name)
    )
    if change is dict:
        server.run(graph)
        assert report.splitlines()[0].endswith(" takes this file.")
    else:
        with pytest.raises(harness.PromptError) as refusal:
            server.run(graph)
        assert report.startswith(refusal.value.message.strip()) and " refuses this file" in report


def test_a_checkpoint_is_inspected_whole_and_saved_from_its_model_alone(server, models, save):
    parts = {
        "model.diffusion_model.": ("flux_tiny", "bf16"),
        "text_encoders.clip_l.transformer.": ("clip_l", "fp8"),
    }
    name = models.checkpoint("inspected.safetensors", parts)
    (report,) = server.run(
        {"1": {"class_type": "InspectCheckpoint", "inputs": {"file": f"checkpoints/{name}"}}}
    ).ui("text")
    assert report.startswith("Load Quantized Checkpoint takes this file.") and server.stats()["models"] == []

    alone = safetensors.torch.load_file(models.path("flux_tiny").with_name(models.model("flux_tiny")))
    size = format_bytes(sum(tensor.nbytes for tensor in alone.values()))
    assert f", from {size}. " in save("part/m", lambda graph: graph.checkpoint(name))[1]


def test_inspect_names_the_kernels_of_the_matmul_in_effect(server, models):
    def matmul(folder, architecture):
        inputs = {"file": f"{folder}/{models.model(architecture, 'fp8')}"}
        (report,) = server.run({"1": {"class_type": "InspectCheckpoint", "inputs": inputs}}).ui("text")
        return re.search(r"with matmul=(\w+)", report)[1]

    assert matmul("text_encoders", "clip_l") == "exact"
    assert matmul("diffusion_models", "flux_tiny") == "auto"
    server.post("/paged_quant/switch", {"take_over": True, "matmul": "fast"})
    assert matmul("diffusion_models", "flux_tiny") == "fast"


@pytest.mark.parametrize(
    ("format", "words"), [("fp8", "it is chosen twice"), ("bf16", "the same kind of encoder")]
)
@pytest.mark.parametrize("type", ["flux", "sdxl"])
def test_one_encoder_in_two_inputs_is_named_as_that(harness, server, models, type, format, words):
    graph = harness.Graph()
    graph.stats(graph.clip(models.model("clip_l", "fp8"), models.model("clip_l", format), type=type))
    with pytest.raises(harness.PromptError, match=words):
        server.run(graph)


def test_the_problem_of_a_damaged_file_is_its_report(cpu_server, models):
    folder = models.root / "diffusion_models"
    whole = (folder / models.model("flux_tiny")).read_bytes()
    prompt = {"1": {"class_type": "InspectCheckpoint", "inputs": {"file": "diffusion_models/x.safetensors"}}}
    for content, words in ((whole, "bfloat16"), (whole[:-9], "x.safetensors: the file is cut off")):
        (folder / "x.safetensors").write_bytes(content)
        assert words in cpu_server.run(prompt).ui("text")[0]


def test_a_change_to_any_shard_is_seen(cpu_server, models):
    first, second = (models.root / "diffusion_models" / f"s-0000{n}-of-00002.safetensors" for n in (1, 2))
    safetensors.torch.save_file({"a.weight": torch.ones(4, 4)}, first)
    prompt = {"1": {"class_type": "InspectCheckpoint", "inputs": {"file": f"diffusion_models/{first.name}"}}}
    assert f"{second.name} is missing" in cpu_server.run(prompt).ui("text")[0]
    for dtype in ("float16", "float64"):
        safetensors.torch.save_file({"b.weight": torch.ones(4, 4, dtype=getattr(torch, dtype))}, second)
        assert dtype in cpu_server.run(prompt).ui("text")[0]
