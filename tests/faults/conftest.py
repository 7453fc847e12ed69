import gc
from collections import Counter

import pytest

from paged_quant import aimdo
from paged_quant.aimdo import reader
from paged_quant.tests.aimdo.conftest import own_arenas  # noqa: F401 (a fixture)
from paged_quant.tests.aimdo.ledger import Ledger
from paged_quant.tests.faults.rig import Rig


@pytest.fixture
def rig(device, tmp_path, monkeypatch):
    """Fails the test if it leaves anything behind."""
    # Pinning the real slots would take most of each run.
    monkeypatch.setattr(reader, "_SLOT", 512 << 10)
    monkeypatch.setattr(reader, "_SLOTS", 2)
    made = Rig(device, tmp_path, Ledger(aimdo.get_backend(device), monkeypatch))
    gc.freeze()  # collections then look only at what the test makes
    yield made
    gc.collect()
    gc.unfreeze()
    made.assert_clean()


def pytest_terminal_summary(terminalreporter):
    faults = Counter(
        tuple(value)
        for report in terminalreporter.stats.get("passed", [])
        for name, value in report.user_properties
        if name == "fault"
    )
    for device, kind in sorted({fault[:2] for fault in faults}):
        absorbed, raised = faults[device, kind, False], faults[device, kind, True]
        terminalreporter.write_line(
            f"{device}, {kind}: {absorbed + raised} faults survived ({absorbed} absorbed, {raised} raised)"
        )
