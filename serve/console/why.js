// Why not this file? How far it got, and its scores beside those of the last file that got in.
import { card, h, link, path, table } from "./dom.js";

const GATES = ["Indexed", "In scope", "Passes filters", "Embedded", "Matches", "Ranks", "Returned"];
// Each verdict's headline, and the gate at which the file stopped.
const VERDICTS = {
  missing: ["No such file", 0],
  not_indexed: ["Not indexed", 0],
  out_of_scope: ["Out of scope", 1],
  filtered: ["Filtered out", 2],
  not_embedded: ["Not yet embedded", 3],
  no_match: ["No match", 4],
  passed_over: ["Passed over", 5],
  outranked: ["Outranked", 5],
  below_threshold: ["Below the threshold", 6],
  reranked: ["Reranked out", 6],
  returned: ["Returned", 7],
};
const SIGNALS = ["keywords", "name", "passage", "meaning", "directory"];

export function verdict(why) {
  const [headline, stop] = VERDICTS[why.verdict];
  const gate = (name, number) =>
    h(
      number < stop ? "li.cleared" : number === stop ? "li.stopped" : "li",
      name,
      number === stop && h("span.unseen", ": it stopped here"),
    );
  return card(
    "Why not this file?",
    link("browse", { uri: why.uri }, path(why.uri)),
    h(
      "div.verdict",
      h("div", h(why.verdict === "returned" ? "h3.good" : "h3.warn", headline), h("p", why.explanation)),
      h("ol.gates", GATES.map(gate)),
    ),
    why.scores && comparison([["This file", why], ...(why.rival ? [["Last one in", why.rival]] : [])]),
  );
}

function comparison(files) {
  const most = Math.max(...files.map(([, { scores }]) => scores.total)) || 1;
  const rows = files.map(([role, { uri, scores }]) => [
    [h("b", role), h("br"), link("browse", { uri }, path(uri))],
    h(
      "div.stacked",
      { "--share": scores.total / most },
      SIGNALS.map((signal, number) => h(`span.part-${number}`, { "--grow": Math.max(scores[signal], 0) * 1e4 })),
    ),
    ...SIGNALS.map((signal, number) => [h(`span.swatch.part-${number}`), scores[signal].toFixed(2)]),
    h("b", scores.total.toFixed(2)),
  ]);
  return table(["File", "What ranked it", ...SIGNALS.map((signal) => `${signal}#`), "Total#"], rows);
}
