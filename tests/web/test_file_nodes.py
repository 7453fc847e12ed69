"""What SaveQuantizedModel and InspectCheckpoint report is true of the disk."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

pytestmark = pytest.mark.comfy


@pytest.fixture
def save(harness, cpu_server, models):
    def save(prefix):
        graph = harness.Graph()
        options = {"format": "float8_e4m3fn", "filename_prefix": prefix, "skip_layers": "double_blocks"}
        graph.add("SaveQuantizedModel", model=graph.model(models.model("flux_tiny")), **options)
        (report,) = cpu_server.run(graph).ui("text")
        return Path(report.removeprefix("Wrote ").partition(": ")[0]), report

    return save


def test_a_saved_file_is_written_again_only_once_it_is_gone(save):
    path, report = save("again/model")
    summary, gap, heading, first_row, *_ = report.splitlines()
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
