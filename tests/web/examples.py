"""The example workflows."""

import json
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NAMES = ("conversion", "image", "lora", "video")


def ui_form(name):
    return json.loads((ROOT / "example_workflows" / f"{name}.json").read_text())


def api_form(name):
    return json.loads((ROOT / "example_workflows" / "api" / f"{name}.json").read_text())
