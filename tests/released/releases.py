"""The releases that are recorded here."""

import json
from pathlib import Path

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/python.json"))


def recorded(path):
    return json.loads(path.read_bytes())


def label(path):
    """A test's id."""
    return path.relative_to(Path(__file__).parent).as_posix()
