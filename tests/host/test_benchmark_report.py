"""The benchmark's arithmetic and tables. They need no server."""

from dataclasses import replace

import pytest
import torch

from paged_quant.benchmarks.suite import patch_report, prompt_report, small_machine_report
from paged_quant.benchmarks.suite.cases import in_running_order
from paged_quant.benchmarks.suite.catalogue import FIGURES
from paged_quant.benchmarks.suite.family_figures import FLUX, H3_LONG, H3_LONG_6
from paged_quant.benchmarks.suite.figures import Results
from paged_quant.benchmarks.suite.pages import publish
from paged_quant.benchmarks.suite.paging_figures import FP8, FP8_512, FP8_WHOLE, REPLAY
from paged_quant.benchmarks.suite.report import faults, markdown, sections
from paged_quant.benchmarks.suite.split import part_of
from paged_quant.harness.gguf_file import q4_0

MACHINE = {"link_bytes_per_second": 50e9, "cores": 1, "ram_bytes": 1}
MACHINE |= dict.fromkeys(["device", "comfyui", "torch", "python", "models"], "")
RAM = {"peak_ram_bytes": 0, "idle_ram_bytes": 0}
EVERY_CASE = in_running_order(case for figure in FIGURES for case in figure.cases)


def results_of(measurements, machine=MACHINE):
    return Results(machine, {case.key: values for case, values in measurements.items()})


def row(title, measurements):
    """The cells after the title."""
    tables = markdown(results_of(measurements))
    (line,) = {line for line in tables.splitlines() if line.startswith(f"| {title}")}
    return [cell.strip() for cell in line.split("|")[2:-1]]


def test_a_speedup_is_stocks_time_over_ours():
    cases = {
        FP8.on("stock"): {"seconds": 0.3, "output_sample": [3, 4]},
        FP8: {**RAM, "seconds": 0.15, "output_sample": [3, 4.5]},
    }
    assert row("fp8, 8 GiB", cases) == ["300 ms", "", "150 ms", "2.00x", "", "10.0%"]
    tuned = {FP8.on("fast"): {"seconds": 0.18}}
    assert row("fp8, 8 GiB", cases | tuned) == ["300 ms", "180 ms", "150 ms", "2.00x", "1.20x", "10.0%"]


def test_a_failed_case_is_shown_and_fails_the_run():
    failed = {FP8: {"error": "out of memory"}, FP8.on("stock"): {"seconds": 0.3}}
    failed[FP8_WHOLE] = {"seconds": 0.1, "streamed_bytes": 0}
    assert row("fp8, 8 GiB", failed)[2:4] == ["failed", ""]
    assert row("Step at 8 GiB", failed) == ["failed"]
    assert faults(results_of(failed)) == [f"{FP8.key} failed"]


@pytest.mark.parametrize(
    ("ours", "tuned", "is_listed"),
    [
        ({"seconds": 0.2}, 0.25, False),
        ({"seconds": 0.29}, 0.4, True),
        ({"seconds": 0.2}, 0.19, True),
        ({"error": "a"}, 0.3, True),
    ],
)
def test_a_tie_a_loss_to_tuned_stock_and_a_failure_are_among_the_losses(ours, tuned, is_listed):
    cases = {FP8: RAM | ours, FP8.on("stock"): {"seconds": 0.3}, FP8.on("fast"): {"seconds": tuned}}
    assert ("| Paging: fp8, 8 GiB |" in sections(results_of(cases))["losses"]) == is_listed


def test_a_step_is_held_against_the_slower_of_arithmetic_and_link():
    def measured(streamed_bytes):
        small = {"seconds": 0.21, "streamed_bytes": streamed_bytes, **RAM}
        return row("Step at 8 GiB", {FP8: small, FP8_WHOLE: {"seconds": 0.14}})

    assert measured(10e9) == ["1.05x"]
    assert measured(1e9) == ["1.50x"]


def test_equal_bits_prove_nothing_about_a_replay_that_never_ran():
    def found(**replayed):
        eager = {"seconds": 0.1, "sha256": "a"}
        return faults(results_of({FP8_512: eager, REPLAY: eager | replayed}))

    assert found(replays=5) == []
    assert (
        found(replays=0)
        == found(replays=5, sha256="b")
        == ["Latents with other bits: replayed against eager"]
    )


def test_cases_have_distinct_keys_and_stock_gets_none_of_our_options():
    assert len({case.key for case in EVERY_CASE}) == len(EVERY_CASE)
    assert replace(REPLAY, matmul="fast").on("stock") == replace(FP8_512, side="stock")


def test_stock_has_one_case_for_both_sets_of_kernels():
    assert FLUX.case.on("stock") == replace(FLUX.case, mma=False).on("stock")
    assert FLUX.case.on("stock").sliced


def test_only_the_figures_at_defaults_leave_the_hosts_attention_and_they_share_stocks_cases():
    for figure in FIGURES:
        ours = {case.attention for case in figure.cases if case.paged}
        assert ours == {"auto" if figure.key.startswith("default-") else "host"}, figure.key
    assert replace(FLUX.case, attention="auto").on("stock") == FLUX.case.on("stock")


def test_figures_have_distinct_keys():
    assert len({figure.key for figure in FIGURES}) == len(FIGURES)


def test_traced_cases_share_no_server_with_others_and_come_last_for_each_model():
    traced = {case.server for case in EVERY_CASE if case.traced}
    assert traced.isdisjoint(case.server for case in EVERY_CASE if not case.traced)
    for model in {case.model for case in EVERY_CASE}:
        order = [case.traced for case in EVERY_CASE if case.model == model]
        assert order == sorted(order)


@pytest.mark.parametrize(
    ("name", "part"),
    [
        (
            "void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<128, cutlass::bfloat16_t>>",
            "attention",
        ),
        ("fmha_cutlassF_bf16_aligned_64x128_rf_sm80", "attention"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", "attention"),
        ("void qk_int_sv_i8_attn_kernel<128u, 64u>", "attention"),
        ("void (anonymous namespace)::quant_qk_fused<__nv_bfloat16>", "attention"),
        ("attention_sm90", "attention"),
        ("attention_rows", "attention"),
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_bias_TNT", "matmul"),
        ("void cutlass::Kernel2<cutlass_80_tensorop_i16832gemm_s8_128x64_128x3_tn_align16>", "matmul"),
        ("gemm_sm80", "matmul"),
        ("gemm_sm90", "matmul"),
        ("gemv", "matmul"),
        ("project", "matmul"),
        ("quantize_rows", "rest"),
        ("finish_sums", "rest"),
        ("void comfy::dequantize_int8_linear_kernel<__nv_bfloat16>", "rest"),
        ("void at::native::vectorized_elementwise_kernel<8, at::native::GeluCUDAKernelImpl>", "rest"),
        ("Memcpy DtoD (Device -> Device)", "rest"),
        ("Memcpy HtoD (Pinned -> Device)", "link"),
    ],
)
def test_a_kernel_is_known_by_its_name(name, part):
    assert part_of(name) == part


def traced(seconds=1.0, activation_bytes=2**30, **kernels):
    trace = [{"name": name, "seconds": time} for name, time in kernels.items()]
    return {"seconds": seconds, "activation_bytes": activation_bytes, "trace": trace}


def test_a_step_is_split_without_the_copies_beside_it():
    measurement = traced(flash_fwd=0.3, gemm_sm80=0.4, gemv=0.1, convert=0.15, **{"Memcpy HtoD": 0.2})
    measurement["blocks"] = [{"count": 38, "fused": True}, {"count": 19, "fused": False}]
    measurement["attention"] = [
        {"count": 56, "kernel": "int8 mma", "reason": None},
        {"count": 1, "kernel": "cuDNN", "reason": "it failed"},
    ]
    tables = markdown(Results(MACHINE, {FLUX.case.key: measurement}))
    cells = "1000 ms | 300 ms | 500 ms | 150 ms | 1.00 GiB | 38 of 57 | 56 layers, int8 mma"
    assert f"| {FLUX.case.key} | {cells} |" in tables


def test_activations_are_held_against_stocks_where_they_were_measured():
    def ratio(ours, stock):
        cases = {H3_LONG: traced(activation_bytes=ours), H3_LONG.on("stock"): traced(activation_bytes=stock)}
        return row("Activations over", cases)

    assert ratio(60, 100) == ["0.60x"]
    assert ratio(None, None) == ["not measured"]


def test_a_clip_that_ran_out_of_memory_did_not_finish():
    failed = {H3_LONG_6: {"error": "out of memory"}}
    assert row("H3 int8, 1344x768x124 finishes", failed) == ["failed"]


def test_tuned_stock_is_named_with_its_version():
    tuned = {FLUX.case.on("int8_attention"): traced(1.2) | {"comfy_kitchen": "0.2.44"}}
    assert "comfy-kitchen 0.2.44" in sections(results_of(tuned))["machine"]


def test_merged_runs_keep_the_later_case_and_only_the_skips_that_still_hold():
    tuned = FP8.on("int8_attention").key
    first = Results(MACHINE, {FP8.key: {"error": "a"}}, {"int8_attention": "no GPU", "gguf": "not installed"})
    merged = first.merged(Results(MACHINE, {FP8.key: {"seconds": 1}, tuned: {"seconds": 2}}))
    assert merged.cases == {FP8.key: {"seconds": 1}, tuned: {"seconds": 2}}
    assert merged.skipped == {"gguf": "not installed"}
    with pytest.raises(ValueError, match="another H200"):
        first.merged(Results(MACHINE | {"device": "H200"}, {}))


def pages(root, readme, manual):
    (root / "docs").mkdir()
    paths = root / "README.md", root / "docs" / "benchmarks.md"
    for path, section in zip(paths, (readme, manual), strict=True):
        path.write_text(f"Before.\n<!-- results: {section} -->\nOld.\n<!-- end -->\nAfter.\n")
    return paths


def flux_at_defaults(models):
    cases = {replace(FLUX.case, attention="auto"): traced(0.4), FLUX.case.on("stock"): traced(0.9)}
    return results_of(cases, MACHINE | {"models": models})


def test_the_readme_and_the_manual_get_the_same_figures_and_keep_their_text(tmp_path):
    paths = pages(tmp_path, "mma", "mma")
    publish(flux_at_defaults("full-size"), tmp_path)
    for text in (path.read_text() for path in paths):
        assert "| 900 ms |  | 400 ms | 2.25x |" in text and "Old." not in text
        assert text.startswith("Before.\n<!-- results") and text.endswith("|\n<!-- end -->\nAfter.\n")


@pytest.mark.parametrize(
    ("models", "section", "why"),
    [("miniature", "mma", "miniature"), ("full-size", "paging", "'paging'")],
)
def test_results_that_cannot_fill_the_pages_change_neither(tmp_path, models, section, why):
    paths = pages(tmp_path, "mma", section)
    with pytest.raises(ValueError, match=why):
        publish(flux_at_defaults(models), tmp_path)
    assert all("Old." in path.read_text() for path in paths)


def test_a_small_machine_is_held_against_the_better_of_the_stock_sides_that_finished():
    ours = {"seconds": 3.0, "compute": 1.0, "beyond_bytes": 2.5e9, "disk_bytes_per_second": 1e9}
    sides = {"ours": ours, "stock": {"error": "killed"}, "fast_disk": {"seconds": 6.0}}
    texts = small_machine_report.sections({"disk": sides})
    assert texts["times"].endswith("| failed | 6.00 s | 3.00 s | 2.00x |")
    assert texts["ratios"].endswith("at 1.00 GB/s | 1.2 |")


@pytest.mark.parametrize("stock", [{}, {"stock": {"error": "killed"}}])
def test_a_small_machine_without_a_stock_result_gets_no_speedup(stock):
    ours = {"seconds": 3.0, "compute": 1.0, "beyond_bytes": 2.5e9, "disk_bytes_per_second": 1e9}
    texts = small_machine_report.sections({"disk": {"ours": ours, **stock}})
    assert texts["times"].endswith("| 3.00 s |  |") and texts["headline"].endswith("|  | 3.00 s |  |")
    assert "over its bound" in texts["ratios"]


def timed(**stages):
    return {"stages": dict.fromkeys(prompt_report.STAGES, 0.0) | stages, "pixels": [3.0, 4.0], "notes": []}


def test_a_whole_prompt_counts_every_stage_against_stock_and_tuned_stock():
    first = {"stock": timed(Loading=1.0, Sampling=5.0), "ours": timed(Loading=2.0, Sampling=6.0)}
    later = {
        "stock": timed(Rewriting=3.0, Text=1.0, Sampling=5.0, Other=1.0),
        "tuned": timed(Sampling=6.0),
        "ours": timed(Text=1.0, Sampling=2.0, Upsampling=1.0),
    }
    texts = prompt_report.sections({"wan": {"first": first, "new text": later}})
    assert texts["headline"].endswith("| 10.0 s | 6.0 s | 4.0 s | 2.50x | 1.50x | 0.75x |")
    assert "| New text |  | 4.0 / 1.0 | 5.0 / 3.0 |  | 10.0 s |" in texts["stages"]


def test_a_whole_prompt_that_failed_is_shown_with_no_speedup():
    sides = {"stock": timed(Sampling=5.0), "ours": {"error": "KSampler: out of memory"}}
    results = {"ltx": {"first": sides, "new text": sides}}
    assert prompt_report.sections(results)["stages"].endswith("|  |  | 5.0 s |  | failed |  |  |")
    assert "KSampler: out of memory" in prompt_report.every_side(results)


def test_a_patchs_cost_is_against_our_own_step_in_the_same_place():
    seconds = {"slice none": 0.1, "slice dora": 0.105, "whole none": 0.02, "whole dora": 0.024}
    results = {f"short_int8 {case}": {"ours": {"seconds": value}} for case, value in seconds.items()}
    rows = patch_report.every_case(results).splitlines()[2:]
    assert [line.split("|")[5].strip() for line in rows] == ["0.0%", "5.0%", "0.0%", "20.0%"]


def test_first_prompts_have_a_table_of_their_own():
    sides = {
        "stock": {"seconds": 3.0, "first_step_seconds": 2.0, "changed_seconds": 2.5},
        "ours": {"seconds": 1.5, "first_step_seconds": 1.25, "changed_seconds": 1.0},
    }
    results = {"z_image_int8 first_4GiB lokr": sides, "z_image_int8 8GiB lokr": sides}
    steps, prompts = patch_report.every_case(results).split("\n\n")
    assert "first" not in steps
    assert prompts.splitlines()[2:] == [
        "| Z-Image int8, 4 GiB, LoKr | 3.00 s | 1.50 s | 2.00x | 2.00 s / 1.25 s | 2.50 s / 1.00 s |"
    ]


def test_the_benchmarks_q4_0_has_the_bytes_of_the_gguf_packages():
    gguf = pytest.importorskip("gguf")
    weight = torch.randn(16, 96, generator=torch.Generator().manual_seed(0))
    weight[3] = 0
    expected = gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType.Q4_0)
    assert torch.equal(q4_0(weight), torch.from_numpy(expected))
