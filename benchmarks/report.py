"""A folder of results as Markdown, with plots."""

import json
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from viking_ray.benchmarks import plots
from viking_ray.benchmarks.run import OURS, RERANKED, SECTIONS, SUMMARISED, read
from viking_ray.benchmarks.targets import TARGETS

HEADINGS = {
    "per_second": "Per second",
    "p50_ms": "p50, ms",
    "p99_ms": "p99, ms",
    "cpu_ms": "CPU each, ms",
    "import_seconds": "Import, s",
    "import_cpu_seconds": "Its CPU, s",
    "start_seconds": "Start, s",
    "files_per_second": "Files/s",
    "passages_per_second": "Passages/s",
}
NOTES = {
    "quality": "Means over queries, ± one standard error. Even queries are for tuning, and odd ones are held out.",
    "memory": "The share of a question's evidence turns that are whole in 1,600 tokens of context: the mean over "
    "questions ± one standard error, and pooled over all evidence turns. Timings are medians over rounds.",
    "serving": "Medians over rounds, with the range of the first column. The embedder is `static`, unless a row says "
    "otherwise. OpenViking runs without an LLM.",
    "ingestion": "Medians over rounds. Memory is the peak resident size of one process.",
    "scale": "Generated passages, with `static`. The rate is at 64 connections, and the latency and CPU time at one.",
}


def report(out: Path) -> str:
    results, parts = read(out), ["# Benchmark results", _about(out)]
    for name in SECTIONS:
        if not (rows := results[results.section == name]).empty:
            parts += [f"## {name.capitalize()}", NOTES[name]]
            parts += [f"![{name.capitalize()}]({name}.png)"] * plots.draw(name, rows, out / f"{name}.png")
            parts += {"quality": _quality, "memory": _memory, "serving": _serving}.get(name, _by_case)(rows)
    text = "\n\n".join([*parts, "## Targets", _targets(results)]) + "\n"
    (out / "report.md").write_text(text, encoding="utf-8")
    return text


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 or value % 1 == 0 else f"{value:#.3g}"


def markdown(table: pd.DataFrame, labels: int = 1) -> str:
    """The first columns are labels, and the rest figures."""
    rule = ["---"] * labels + ["---:"] * (len(table.columns) - labels)
    rows = [list(table.columns), rule, *table.fillna("").to_numpy().tolist()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _about(out: Path) -> str:
    lines = []
    for name in (name for name in SECTIONS if (out / f"{name}.json").exists()):
        about = json.loads((out / f"{name}.json").read_text())
        machine, options = about["machine"], about["options"]
        changed = [f"{key} `{options[key]}`" for key in ("config_file", "embedder", "queries") if options[key]]
        lines.append(
            f"- {name.capitalize()}{'' if about['finished'] else ' (**unfinished**)'}: commit {about['commit']}, "
            f"{machine['cores']} cores of {machine['cpu']}, {machine['memory_gib']} GiB, seed {about['seed']}, "
            f"{', '.join([*changed, *about['variables']]) or 'default settings'}; {about['seconds']} s."
        )
    return "\n".join(lines)


def _mean(values: pd.Series, sign: str = "") -> str:
    return f"{values.mean():{sign}.3f} ± {values.sem():.3f}"


def _halves(values: pd.Series) -> str:
    return " / ".join(f"{mean:.3f}" for mean in values.groupby(values.index.astype(int) % 2).mean())


def _spread(values: pd.Series, unit: str = "") -> str:
    return number(values.median()) + unit + f" ({number(values.min())}–{number(values.max())})" * (len(values) > 1)


def _quality(rows: pd.DataFrame) -> Iterator[str]:
    for name, own in rows.groupby("case", sort=False):
        scores, table = own.pivot(index="sample", columns=["system", "measure"], values="value"), []
        for system in own.system.unique():
            row, score = {"System": system}, scores[system]
            for measure in ("recall@5", "nDCG@10"):
                row |= {measure: _mean(score[measure]), f"{measure}, even / odd": _halves(score[measure])}
            row |= {measure: _mean(score[measure]) for measure in ("recall@1", "recall@10", "MRR@10")}
            row["tokens"] = f"{score.tokens.mean():,.0f} ± {score.tokens.sem():,.0f}"
            if OURS in scores and system != OURS:
                row["nDCG@10 less ours, paired"] = _mean(score["nDCG@10"] - scores[OURS]["nDCG@10"], "+")
            table.append(row)
        yield from (f"### {name}, {len(scores):,} queries", markdown(pd.DataFrame(table)))
    for system, section in {RERANKED: "rerank", SUMMARISED: "llm"}.items():
        if system not in set(rows.system):
            yield f"Not run: {system}. It needs a configuration with `[{section}]`."


def _memory(rows: pd.DataFrame) -> Iterator[str]:
    timed, table = rows.measure == "p50_ms", []
    for case, own in rows[~timed].groupby("case", sort=False):
        scores = own.pivot(index="sample", columns="measure", values="value")
        row = {"Questions": f"{case} ({len(scores)})", "Evidence": _mean(scores.evidence)}
        row["Pooled"] = f"{(scores.evidence * scores.turns).sum() / scores.turns.sum():.3f}"
        row |= {"Tokens": number(scores.tokens.mean()), "p50, ms": number(scores.ms.median())}
        table.append(
            row | ({"Correct, model-judged": _mean(scores["model-judged"])} if "model-judged" in scores else {})
        )
    yield from [markdown(pd.DataFrame(table))] * bool(table)
    yield from _by_case(rows[timed])


def _timings(rows: pd.DataFrame) -> pd.DataFrame:
    table = []
    for (case, system), own in rows[rows.measure != "requests"].groupby(["case", "system"], sort=False):
        row = {"Case": case, "System": system}
        for place, (measure, values) in enumerate(own.groupby("measure", sort=False).value):
            heading = HEADINGS.get(measure) or measure.capitalize().replace("_mib", ", MiB").replace("_", " ")
            row[heading] = (
                number(values.sum() if measure == "errors" else values.median()) if place else _spread(values)
            )
        table.append(row)
    return pd.DataFrame(table)


def _serving(rows: pd.DataFrame) -> Iterator[str]:
    for _, own in rows.groupby(rows.case.str.partition(",")[0], sort=False):
        yield markdown(_timings(own).sort_values("Case", kind="stable"), 2)


def _by_case(rows: pd.DataFrame) -> Iterator[str]:
    for case, own in rows.groupby("case", sort=False):
        yield markdown(_timings(own).drop(columns="Case").rename(columns={"System": case[0].upper() + case[1:]}))


def _targets(results: pd.DataFrame) -> str:
    table = []
    for target in TARGETS:
        samples, unit, bound = target.samples(results), "×" * bool(target.over), "≤ " * (target.aim < target.must)
        row = {"Measure": target.name, "Value": "", "Even / odd": ""}
        if not samples.empty:
            row |= (
                {"Value": _spread(samples, unit)} if unit else {"Value": _mean(samples), "Even / odd": _halves(samples)}
            )
        row |= {"Must": f"{bound}{target.must:g}{unit}", "Aim": f"{bound}{target.aim:g}{unit}"}
        table.append(row | {"Met": target.verdict(results)})
    return markdown(pd.DataFrame(table))
