"""What each release in tests/released promised of its nodes, routes, statistics and workflows."""

import json

import pytest

from paged_quant.tests.aimdo.turns import until
from paged_quant.tests.released import served
from paged_quant.tests.released.releases import RELEASES, label, recorded
from paged_quant.tests.released.surface import losses
from paged_quant.tests.web.examples import skip_if_too_new

pytestmark = pytest.mark.comfy

SMALL = {"width": 16, "height": 16, "length": 5, "steps": 2}
WAN_FILES = [
    f"wan{name}_14B_fp8_scaled.safetensors" for name in ("2.1_t2v", "2.2_t2v_high_noise", "2.2_t2v_low_noise")
]
# No small model takes the conditioning of these, so the server only has to accept them.
WITHOUT_SMALL_MODELS = ("h3", "krea2")


@pytest.mark.parametrize("release", RELEASES, ids=label)
def test_its_nodes_routes_and_statistics_remain(server, models, release):
    lost = losses(recorded(release / "server.json"), served.describe(server, models))
    assert not lost, "\n".join(lost)


@pytest.mark.parametrize(
    "path", [path for release in RELEASES for path in sorted(release.glob("workflows/api/*"))], ids=label
)
def test_its_example_runs_on_small_files(server, models, small_files, path):
    """test_frontend.py shows that its other form gives this prompt."""
    files = small_files | dict.fromkeys(WAN_FILES, models.model("wan_for_clip_l", "fp8"))
    workflow, sizes = recorded(path), {} if path.stem in WITHOUT_SMALL_MODELS else SMALL
    for node in workflow.values():
        for key, value in node["inputs"].items():
            node["inputs"][key] = files.get(value, value) if isinstance(value, str) else sizes.get(key, value)
            if key.endswith("_at_step"):  # each of Wan 2.2's experts has ten of the steps
                node["inputs"][key] = value // 10
    if path.stem in WITHOUT_SMALL_MODELS:
        skip_if_too_new(server, path.stem)
        prompt_id = server.queue(workflow)  # raises if any node is invalid
        until(lambda: server.interrupt() or server.get(f"/history/{prompt_id}"))
        return
    before = set(server.output_folder.rglob("*.*"))

    result = server.run(workflow)
    (made,) = set(server.output_folder.rglob("*.*")) - before
    assert made.stat().st_size > 0
    if "SaveQuantizedModel" in json.dumps(workflow):
        made.unlink()
    else:
        (snapshot,) = result.ui("vbar_stats")
        assert len(snapshot["models"]) >= 2 and all(model["steps"] for model in snapshot["models"])
