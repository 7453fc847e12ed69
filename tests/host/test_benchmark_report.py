"""The benchmark's arithmetic and verdicts. They need no server."""

from dataclasses import replace

from paged_quant.benchmarks.suite import figures
from paged_quant.benchmarks.suite.cases import in_running_order
from paged_quant.benchmarks.suite.figures import FP8, FP8_512, FP8_WHOLE, REPLAY
from paged_quant.benchmarks.suite.report import markdown

MACHINE = {"link_bytes_per_second": 50e9, "cores": 1, "ram_bytes": 1}
MACHINE |= dict.fromkeys(["device", "comfyui", "torch", "python", "models"], "")
RAM = {"peak_ram_bytes": 0, "idle_ram_bytes": 0}
EVERY_CASE = in_running_order(case for figure in figures.FIGURES for case in figure.cases)


def row(title, measurements):
    """The cells after the title."""
    tables = markdown(figures.Results(MACHINE, {case.key: values for case, values in measurements.items()}))
    (line,) = [line for line in tables.splitlines() if line.startswith(f"| {title}")]
    return [cell.strip() for cell in line.split("|")[2:-1]]


def test_a_speedup_is_stocks_time_over_ours():
    stock = {FP8.on("stock"): {"seconds": 0.3, "output_sample": [3, 4]}}
    met = row("fp8, 8 GiB", stock | {FP8: {**RAM, "seconds": 0.15, "output_sample": [3, 4.5]}})
    assert met == ["300 ms", "", "150 ms", "2.00x", "1.5x", "yes", "10.0%"]
    assert row("fp8, 8 GiB", stock | {FP8: {**RAM, "seconds": 0.201}})[3:6] == ["1.49x", "1.5x", "**no**"]


def test_a_failed_case_never_meets_its_target():
    failed = {FP8: {"error": "out of memory"}, FP8.on("stock"): {"seconds": 0.3}}
    failed[FP8_WHOLE] = {"seconds": 0.1, "streamed_bytes": 0}
    assert row("fp8, 8 GiB", failed)[2:6] == ["failed", "", "1.5x", "**no**"]
    assert row("Step at 8 GiB", failed) == ["failed", "1.1x", "**no**"]


def test_a_step_is_held_against_the_slower_of_arithmetic_and_link():
    def measured(streamed_bytes):
        small = {"seconds": 0.21, "streamed_bytes": streamed_bytes, **RAM}
        return row("Step at 8 GiB", {FP8: small, FP8_WHOLE: {"seconds": 0.14}})

    assert measured(10e9) == ["1.05x", "1.1x", "yes"]
    assert measured(1e9) == ["1.50x", "1.1x", "**no**"]


def test_equal_bits_prove_nothing_about_a_replay_that_never_ran():
    def verdict(**replayed):
        eager = {"seconds": 0.1, "sha256": "a"}
        return row("Latents with other bits: replayed", {FP8_512: eager, REPLAY: eager | replayed})[-1]

    assert verdict(replays=5) == "yes"
    assert verdict(replays=0) == verdict(replays=5, sha256="b") == "**no**"


def test_cases_have_distinct_keys_and_stock_gets_none_of_our_options():
    assert len({case.key for case in EVERY_CASE}) == len(EVERY_CASE)
    assert replace(REPLAY, matmul="fast").on("stock") == replace(FP8_512, side="stock")
