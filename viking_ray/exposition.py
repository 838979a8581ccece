"""Totals and readings, in Prometheus's text format."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate, product

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from viking_ray.metrics import BUCKETS, METRICS, VALUE, Figure

_BOUNDS = [*map(floatToGoString, BUCKETS), "+Inf"]


class Page(Collector):
    def __init__(self, figures: Iterable[Figure]) -> None:
        self._figures: dict[str, dict[tuple[str, ...], dict[int, list[float]]]] = defaultdict(dict)
        for (name, labels, bucket), value in figures:
            self._figures[name].setdefault(labels, {}).setdefault(bucket, []).append(value)

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self)

    def collect(self) -> Iterator[prometheus_client.Metric]:
        for metric in METRICS:
            kinds = {"counter": CounterMetricFamily, "gauge": GaugeMetricFamily, "histogram": HistogramMetricFamily}
            family = kinds[metric.kind](metric.name, metric.help, labels=list(metric.labels))
            series = self._figures[metric.name]
            for labels in sorted({*series, *product(*metric.labels.values())}):
                parts = series.get(labels, {})
                value = metric.merge(parts.get(VALUE, [0]))
                if metric.kind == "histogram":
                    counts = accumulate(sum(parts.get(bucket, ())) for bucket in range(len(_BOUNDS)))
                    family.add_metric(labels, list(zip(_BOUNDS, counts, strict=True)), value)
                else:
                    family.add_metric(labels, value)
            yield family
