// Request rate and latency, from the differences between readings of /metrics.
import { send, stay } from "./api.js";
import { card, duration, empty, h, table } from "./dom.js";

const READINGS = 21; // A minute's.
const SAMPLE = /^openviking_http_(?:requests_total|request_duration_seconds_bucket)\{(.*)\} (\S+)/gm;
const GATHERED = /^viking_ray_gathered_timestamp_seconds\S* (\S+)/m;
const POLLED = /^\/($|console\/|metrics$|health$|ready$|api\/v1\/(tasks|system\/(cluster|status))$)/; // By this page, or probes.

// Answers a function that takes one more reading, and draws those that it has.
export function traffic() {
  const readings = [];
  let text; // Or the error. Metrics that are off stay off.
  return async () => {
    if (text?.status !== 404)
      text = await send("/metrics", { signal: stay() }).then(
        (response) => response.text(),
        (error) => error,
      );
    if (text instanceof Error) return card("Traffic", null, empty("There are no metrics.", text.message));
    const time = Number(text.match(GATHERED)?.[1]);
    if (time !== readings.at(-1)?.time && readings.push({ time, counts: parse(text) }) > READINGS) readings.shift();
    const steps = readings.slice(1).map((reading, index) => figures(between(readings[index], reading)));
    const span = between(readings[0], readings.at(-1)),
      all = figures(span);
    const routes = [...new Set(span.samples.map((sample) => sample.route))]
      .map((route) => [route, figures(span, route)])
      .filter(([, { rate }]) => rate > 0);
    const shown = {
      rate: (rate) => rate.toFixed(1),
      median: duration,
      slow: duration,
      errors: (share) => `${(share * 100).toFixed(1)}%`,
    };
    const cells = (values) =>
      Object.entries(shown).map(([name, show]) => (Number.isFinite(values[name]) ? show(values[name]) : "–"));
    const names = ["Requests a second", "Median", "95th percentile", "Server errors"];
    return card(
      "Traffic",
      steps.length ? `All gateways, over the last ${Math.round(span.seconds)} s` : "Measuring…",
      h(
        "div.tiles",
        Object.keys(shown).map((name, index) =>
          h(
            "div",
            h("p.muted", names[index]),
            h("strong", cells(all)[index]),
            chart(steps.map((step) => step[name] || 0)),
          ),
        ),
      ),
      routes.length > 0 &&
        table(
          ["Route", ...names.map((name) => `${name}#`)],
          routes
            .sort(([, a], [, b]) => b.rate - a.rate)
            .slice(0, 8)
            .map(([route, values]) => [h("code", route), ...cells(values)]),
        ),
    );
  };
}

const parse = (text) => new Map([...text.matchAll(SAMPLE)].map(([, labels, value]) => [labels, Number(value)]));

// What each series gained. One that fell was reset, and has gained all that it now has.
function between(before, after) {
  const samples = [...after.counts].map(([labels, value]) => {
    const named = Object.fromEntries([...labels.matchAll(/(\w+)="([^"]*)"/g)].map(([, name, text]) => [name, text]));
    const had = before.counts.get(labels) ?? 0;
    return { ...named, gained: value < had ? value : value - had };
  });
  return { seconds: after.time - before.time, samples: samples.filter((sample) => !POLLED.test(sample.route)) };
}

function figures({ seconds, samples }, route) {
  const buckets = new Map();
  let requests = 0,
    errors = 0;
  for (const { le, status, gained } of samples.filter((sample) => !route || sample.route === route)) {
    if (le) buckets.set(le, (buckets.get(le) ?? 0) + gained);
    else ((requests += gained), (errors += status?.startsWith("5") ? gained : 0));
  }
  const bounds = [...buckets]
    .map(([le, number]) => [le === "+Inf" ? Infinity : Number(le), number])
    .sort(([a], [b]) => a - b);
  return {
    rate: requests / seconds,
    errors: errors / requests,
    median: quantile(bounds, 0.5),
    slow: quantile(bounds, 0.95),
  };
}

// In milliseconds, interpolated within a bucket as Prometheus does.
function quantile(buckets, share) {
  const wanted = share * buckets.at(-1)?.[1],
    at = buckets.findIndex(([, number]) => number >= wanted);
  if (!wanted) return NaN;
  const [low, under] = buckets[at - 1] ?? [0, 0],
    [high, number] = buckets[at];
  return 1000 * (high === Infinity ? low : low + ((high - low) * (wanted - under)) / (number - under));
}

function chart(values) {
  const most = Math.max(...values) || 1,
    padded = [...Array(READINGS - 1 - values.length).fill(0), ...values];
  return h(
    "div.chart",
    { "aria-hidden": "true" },
    padded.map((value) => h("span", { "--share": value / most })),
  );
}
