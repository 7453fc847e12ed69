import re

import torch

from paged_quant import aimdo, quant
from paged_quant.cli import timings
from paged_quant.cli.main import main


def test_the_report_covers_the_machine_and_every_format(device, capsys):
    status = main(["doctor", "--device", str(device)])
    report = capsys.readouterr().out
    if device.type == "cuda":
        with capsys.disabled():  # a record of the card that the GPU tests ran on
            print(f"\n{report}")
        assert torch.cuda.get_device_name(device) in report and "locking files" in report
        assert report.count("(auto)") == len(timings.FORMATS) + 2
    assert status == 0, report
    result = (
        "Every check ran."
        if device.type == "cuda"
        else "Not run: the kernels' times (there is no NVIDIA card)."
    )
    assert report.endswith(f"Result\n  {result}\n")
    for fact in (torch.__version__, "a trial page was mapped", "may be locked", "because", "engines"):
        assert fact in report
    assert float(re.search(r"([\d.]+) GB/s", report)[1]) > 0
    assert set(re.findall(r"\w+", report)) >= quant.QUANT_ALGOS.keys() - {"plain"}


def test_one_broken_part_does_not_hide_the_rest(monkeypatch, capsys):
    def refuse(size):
        raise aimdo.DriverError("allocate_host", 1, "REFUSED")

    backend = aimdo.get_backend("cpu")
    monkeypatch.setitem(vars(backend), "allocate_host", refuse)
    monkeypatch.setitem(vars(backend), "granularity", 0)
    assert main(["doctor", "--device", "cpu"]) == 1
    report = capsys.readouterr().out
    assert re.search(
        r"every layer is streamed.*FAILED .*allocate_host failed.*Jetson DLA.*Failed: Link\.", report, re.S
    )
