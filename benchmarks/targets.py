"""The figures that the product is held to."""

import tomllib
from importlib.resources import files

import msgspec
import pandas as pd
from viking_ray.benchmarks.run import KEY


class Target(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    figure: tuple[str, str, str, str]
    must: float
    aim: float
    over: str = ""  # The system whose figure divides it.

    def samples(self, results: pd.DataFrame) -> pd.Series:
        """By round or query. Empty if it was not measured."""
        values = self._of(results, *self.figure[2:])
        return (values / self._of(results, self.over, self.figure[3])).dropna() if self.over else values

    def value(self, results: pd.DataFrame) -> float:
        return self.samples(results).median() if self.over else self.samples(results).mean()

    def verdict(self, results: pd.DataFrame) -> str:
        if errors := sum(self._of(results, system, "errors").sum() for system in (self.figure[2], self.over)):
            return f"**no**: {errors:.0f} errors"
        if self.samples(results).empty:
            return "not run"
        sign, value = 1 if self.aim > self.must else -1, round(self.value(results), 9)
        return "aim" if sign * value >= sign * self.aim else "must" if sign * value >= sign * self.must else "**no**"

    def _of(self, results: pd.DataFrame, system: str, measure: str) -> pd.Series:
        return results[(results[KEY] == [*self.figure[:2], system, measure]).all(axis=1)].set_index("sample").value


TARGETS = msgspec.convert(
    tomllib.loads(files(__package__).joinpath("targets.toml").read_text())["target"], list[Target]
)
