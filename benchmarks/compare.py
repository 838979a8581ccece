"""Which differences between two runs exceed the noise."""

import math
import warnings
from pathlib import Path

import pandas as pd
from scipy import stats
from viking_ray.benchmarks.report import markdown, number
from viking_ray.benchmarks.run import KEY, read
from viking_ray.benchmarks.targets import TARGETS

from viking_ray.errors import InvalidArgument

FALSE_SHARE = 0.05  # Of the differences that are called real. Among hundreds, some would pass a plain test by chance.


def differences(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    """Quality is paired by query. A timing has only its rounds, whose spread is the noise."""
    rows, first, second = [], _samples(before), _samples(after)
    for key in (key for key in first if key in second):
        paired = key[0] in ("quality", "memory") and key[3] != "p50_ms"
        a, b = first[key].align(second[key], join="inner") if paired else (first[key], second[key])
        if not (a.empty or b.empty):
            rows.append((*key, a.mean(), b.mean(), _chance(a, b, paired)))
    if not rows:
        raise InvalidArgument("The two runs have no figure in common. Run the same section on the same sets.")
    table = pd.DataFrame(rows, columns=[*KEY, "before", "after", "p"])
    adjusted = table.dropna(subset="p").groupby("section").p.transform(stats.false_discovery_control)
    return table.assign(verdict=(adjusted < FALSE_SHARE).map({True: "real", False: "noise"})).fillna(
        {"verdict": "one sample"}
    )


def compare(before: Path, after: Path, everything: bool) -> str:
    table = differences(read(before), read(after))
    counts = table.verdict.value_counts()
    summary = f"Of {len(table)} figures, {counts.get('real', 0)} differ by more than the noise"
    summary += f", and {counts.get('one sample', 0)} have too few samples to tell.\n"
    if (table := table if everything else table[table.verdict == "real"]).empty:
        return summary
    table["change"] = [f"{b / a - 1:+.1%}" if a else "" for a, b in zip(table.before, table.after, strict=True)]
    table[["before", "after"]], table["p"] = (
        table[["before", "after"]].map(number),
        table.p.map("{:.1g}".format, "ignore"),
    )
    return f"{markdown(table[[*KEY, 'before', 'after', 'change', 'p', 'verdict']], len(KEY))}\n\n{summary}"


def _samples(results: pd.DataFrame) -> dict[tuple[str, ...], pd.Series]:
    """With the targets' ratios, which a drift of the machine's speed between the runs leaves alone."""
    groups = results[results.measure != "requests"].groupby(KEY, sort=False)
    ratios = {
        ("ratios", each.figure[1], f"{each.figure[2]} / {each.over}", each.figure[3]): each.samples(results)
        for each in TARGETS
        if each.over
    }
    return {key: rows.set_index("sample").value.dropna() for key, rows in groups} | ratios


def _chance(a: pd.Series, b: pd.Series, paired: bool) -> float:
    if min(len(a), len(b)) < 2:
        return math.nan
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Of samples without any spread.
        test = stats.ttest_rel(a, b) if paired else stats.ttest_ind(a, b, equal_var=False)
    return 1.0 if math.isnan(test.pvalue) else test.pvalue
