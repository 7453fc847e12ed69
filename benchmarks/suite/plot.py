"""Draws step time against the card's size."""

from __future__ import annotations

from pathlib import Path

from .figures import Results
from .paging_figures import CURVE, FP8_WHOLE


def plot_card_sizes(results: Results, path: Path) -> None:
    """Draws nothing unless ours ran on the whole card and on a smaller one."""
    cases = [case for case in (*CURVE, FP8_WHOLE) if results.get(case) is not None]
    if FP8_WHOLE not in cases or len(cases) < 2:
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    places = [case.card or 15 for case in cases]

    def draw(label: str, seconds: list[float | None], colour: str, style: str, label_offset: int) -> None:
        points = [(x, 1000 * y) for x, y in zip(places, seconds, strict=True) if y is not None]
        axes.plot([x for x, _ in points], [y for _, y in points], style, color=colour, label=label)
        for point in points if label_offset else []:
            offset = {"xytext": (0, label_offset), "textcoords": "offset points"}
            axes.annotate(f"{point[1]:.0f}", point, ha="center", color=colour, fontsize=9, **offset)  # type: ignore[arg-type]

    draw("Stock ComfyUI", [results.get(case.on("stock")) for case in cases], "#b3541e", "s-", 8)
    draw("PagedQuant", [results.get(case) for case in cases], "#1f63b5", "o-", -15)
    bound = [max(results.get(FP8_WHOLE), results.link_seconds(case)) for case in cases]
    draw("Limit: our resident step, or our copies at the link's rate", bound, "#666666", ":", 0)

    axes.set_title(f"Flux-sized fp8 model, 1024 px, {results.machine['device']}", fontsize=11)
    axes.set_xticks(places, [f"{case.card} GiB" if case.card else "whole card" for case in cases])
    axes.set_ylabel("ms per step (lower is better)")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    axes.legend(frameon=False, loc="lower left")
    figure.savefig(path)
