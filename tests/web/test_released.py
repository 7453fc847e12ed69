"""What each release in tests/released promised of its nodes, routes, statistics and workflows."""

import json

import pytest

from paged_quant.tests.released import served
from paged_quant.tests.released.releases import RELEASES, label, recorded
from paged_quant.tests.released.surface import losses

pytestmark = pytest.mark.comfy

SMALL = {"width": 16, "height": 16, "length": 5, "steps": 1}


@pytest.mark.parametrize("release", RELEASES, ids=label)
def test_its_nodes_routes_and_statistics_remain(server, models, release):
    lost = losses(recorded(release / "server.json"), served.describe(server, models))
    assert not lost, "\n".join(lost)


@pytest.mark.parametrize(
    "path", [path for release in RELEASES for path in sorted(release.glob("workflows/api/*"))], ids=label
)
def test_its_example_runs_on_small_files(server, models, small_files, path):
    """test_frontend.py shows that its other form gives this prompt."""
    files = small_files | {"wan2.1_t2v_14B_fp8_scaled.safetensors": models.model("wan_for_clip_l", "fp8")}
    workflow = recorded(path)
    for node in workflow.values():
        for key, value in node["inputs"].items():
            node["inputs"][key] = files.get(value, value) if isinstance(value, str) else SMALL.get(key, value)
    before = set(server.output_folder.rglob("*.*"))

    result = server.run(workflow)
    (made,) = set(server.output_folder.rglob("*.*")) - before
    assert made.stat().st_size > 0
    if "SaveQuantizedModel" in json.dumps(workflow):
        made.unlink()
    else:
        (snapshot,) = result.ui("vbar_stats")
        assert [bool(model["steps"]) for model in snapshot["models"]] == [True, True]
