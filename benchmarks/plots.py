"""One small figure for each section that is better seen than read."""

from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from viking_ray.benchmarks.run import FULL, ONE, OURS, PACED

BLUE, PALE, GREY = "#1f6fb4", "#9cc3e4", "#8c8c8c"


def draw(section: str, rows: pd.DataFrame, file: Path) -> bool:
    figure = Figure(figsize=(10, 3), layout="constrained")
    if plot := {"quality": _quality, "serving": _serving, "scale": _scale}.get(section):
        plot(figure, rows)
        for axes in figure.axes:
            axes.spines[["top", "right"]].set_visible(False)
            axes.title.set_fontsize(10)
            axes.tick_params(labelsize=8)
        figure.savefig(file, dpi=100)
    return bool(plot)


def _colour(system: str) -> str:
    return BLUE if system == OURS else PALE if system.startswith(OURS) else GREY


def _quality(figure: Figure, rows: pd.DataFrame) -> None:
    sets, systems = rows[rows.measure == "nDCG@10"].groupby("case", sort=False), list(rows.system.unique())
    figure.set_figheight(1 + 0.22 * len(systems))
    for axes, (name, own) in zip(figure.subplots(1, len(sets), sharey=True, squeeze=False)[0], sets, strict=True):
        for system, values in own.groupby("system").value:
            axes.errorbar(values.mean(), systems.index(system), xerr=values.sem(), fmt="o", color=_colour(system))
        axes.set(
            title=name,
            xlabel="nDCG@10",
            yticks=range(len(systems)),
            yticklabels=systems,
            ylim=(len(systems) - 0.5, -0.5),
        )
        axes.grid(axis="y", alpha=0.3)


def _serving(figure: Figure, rows: pd.DataFrame) -> None:
    panels = {FULL: ("per_second", "Per second"), ONE: ("p50_ms", "Median ms"), PACED: ("p99_ms", "p99 ms")}
    colours: dict[str, Any] = {OURS: BLUE, f"{OURS} during upload": PALE, f"{OURS} during ingest": "#e08a2e"}
    for axes, (load, (measure, label)) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        own = rows[rows.case.str.endswith(load) & (rows.measure == measure)]
        if not own.empty:
            table = own.pivot_table("value", own.case.str.partition(",")[0].to_numpy(), "system", "median", sort=False)
            table.plot.bar(ax=axes, color=[colours.get(name, GREY) for name in table], width=0.85, rot=0, legend=False)
            for bars in axes.containers:
                axes.bar_label(
                    bars, fmt=lambda x: f"{x:,.{int(x < 10)}f}" * bool(x), fontsize=7, rotation=90, padding=2
                )
            axes.margins(y=0.18)
        axes.set(title=f"{label}, {load}", xlabel="")
    legend = {name: bar for axes in figure.axes for bar, name in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=4, frameon=False, fontsize=9)


def _scale(figure: Figure, rows: pd.DataFrame) -> None:
    sizes, layouts = (
        own.groupby(["measure", "system"], sort=False).value.median()
        for own in (rows[rows.case == "passages"], rows[rows.case != "passages"])
    )
    panels = {"p50_ms": "Median ms, one connection", "per_second": f"Per second, {FULL}", "memory_mib": "Memory, MiB"}
    every = figure.subplots(1, 3 + (not layouts.empty))
    for axes, (measure, title) in zip(every, panels.items(), strict=False):
        if measure in sizes:
            axes.plot(counts := sizes[measure].index.astype(int), sizes[measure], "o-", color=BLUE)
            axes.set(title=title, xlabel="Passages", xscale="log", ylim=(0, 1.1 * sizes[measure].max()))
            axes.set_xticks(counts, [f"{count:,}" for count in counts])
            axes.minorticks_off()
    if not layouts.empty:
        every[3].bar(layouts["per_second"].index, layouts["per_second"], color=BLUE)
        every[3].set(title=panels["per_second"], xlabel="Shards x replicas")
