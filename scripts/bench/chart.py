"""Draws the main table."""

from pathlib import Path

from .speed import TITLES, TORCH, Result


def draw_chart(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    by_mode = {
        mode: [r for r in results if r.mode == mode]
        for mode in dict.fromkeys(r.mode for r in results)
    }
    figure = Figure(figsize=(7.5, 1.5 + 0.27 * len(results)), layout="constrained")
    heights = [len(found) + 1 for found in by_mode.values()]
    panels = figure.subplots(len(by_mode), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    for panel, (mode, found) in zip(panels, by_mode.items(), strict=True):
        names, ratios = [r.workload for r in found], [r.speed_up(TORCH) for r in found]
        bars = panel.barh(names, [ratio - 1 for ratio in ratios], left=1, label="against torch.nn")
        panel.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=7)
        if len(found[0].seconds) > 2:
            best = [r.against_best() for r in found]
            panel.plot(
                best, names, "D", color="tab:orange", markersize=5, label="against the fastest peer"
            )
            panel.legend(loc="center right")
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=TITLES[mode], xscale="log")
        panel.invert_yaxis()
    ticks = [0.5, 1, 2, 5, 10, 20, 50, 100, 200]
    panels[-1].set_xticks(ticks, [f"{tick}x" for tick in ticks])
    panels[-1].set_xlabel("speed relative to the peer; left of 1x we lose")
    figure.savefig(path, dpi=110)
