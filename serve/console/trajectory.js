// Draws the steps of one search on the part of the directory tree that they touched.
import { ROOT, bar, card, count, duration, h, link, names, several, tag, uriOf } from "./dom.js";

const STAGES = ["embed", "position", "drill", "rerank"];

export function trajectory({ events, statistics }, scopes, hits, fields, why) {
  const root = grow(events, [scopes ?? []].flat(), hits, why);
  const best = Math.max(
    ...events.flatMap((event) => (event.step === "rerank" ? [] : (event.files ?? [])).map((file) => file.score ?? 0)),
  );
  const summary = `${several(statistics.passages, "passage")} → ${several(statistics.candidates, "candidate")} → ${count(statistics.opened)} opened`;
  return card(
    "Trajectory",
    summary,
    times(statistics.milliseconds),
    h("ul.tree", branch(root, [], { best, fields })),
    h(
      "p.legend",
      "The search starts at the directories that match best, and opens them in the order shown. ",
      "Each lends its score to its files. A file's figure here is what ranked it.",
    ),
  );
}

function times(milliseconds) {
  const stages = STAGES.filter((stage) => stage in milliseconds);
  return h(
    "div.times",
    h(
      "div.stacked",
      stages.map((stage, number) => h(`span.part-${number}`, { "--grow": Math.max(milliseconds[stage], 0) * 100 })),
    ),
    h(
      "ul.key",
      stages.map((stage, number) =>
        h("li", h(`span.swatch.part-${number}`), `${stage} `, h("b", duration(milliseconds[stage]))),
      ),
    ),
  );
}

// Each node notes what happened to it, and `walked` whether the search opened or returned anything at or below it.
function grow(events, scopes, hits, why) {
  const root = { uri: ROOT, children: new Map() };
  function note(uri, facts) {
    let node = root;
    names(uri).forEach((name, depth, path) => {
      if (!node.children.has(name))
        node.children.set(name, { uri: uriOf(path.slice(0, depth + 1)), children: new Map() });
      node = node.children.get(name);
      node.walked ||= Boolean(facts.opened || facts.place);
    });
    Object.assign(node, { ...facts, noted: true, opened: node.opened ?? facts.opened });
  }
  const files = (event) => event.files.forEach(({ uri, score }) => note(uri, { file: true, score }));
  let opened = 0;
  for (const scope of scopes) if (/^viking:\/\/resources/.test(scope)) note(scope, { scope: true }); // Others have aliases.
  for (const event of events) {
    if (event.step === "position") {
      for (const { uri, score } of event.directories)
        note(uri, { start: true, score: score / event.directories[0].score });
      files(event);
    } else if (event.step === "open") {
      note(event.uri, { opened: ++opened, score: event.score });
      files(event);
    } else if (event.step === "settle") {
      const left = Object.entries(event.scores)
        .filter(([uri]) => !events.some((each) => each.uri === uri))
        .sort(([, a], [, b]) => b - a);
      left.forEach(([uri, score], index) => note(uri, { passed: true, nearly: index < 3, score }));
    } else if (event.step === "rerank") {
      for (const { uri, score } of event.files) note(uri, { file: true, reranked: score });
    }
  }
  hits.forEach(({ uri }, index) => note(uri, { file: true, place: index + 1 }));
  if (why && !["missing", "not_indexed"].includes(why.verdict))
    note(why.uri, { file: true, asked: true, ...(why.scores && { score: why.scores.total }) });
  if (why?.directory) note(why.directory, { parted: true });
  return root;
}

// The ways to hits come first, then what was opened, then the rest by score.
function standing(node) {
  const own = node.place ?? (node.opened ? 1000 + node.opened : 10000 - (node.score ?? 0));
  return (node.standing ??= Math.min(own, ...[...node.children.values()].map(standing)));
}

const matters = (node) =>
  node.place || node.asked || node.parted || node.start || node.nearly || [...node.children.values()].some(matters);

// `above` has the names of the directories that were only passed through, which share this node's line.
function branch(node, above, context) {
  const children = [...node.children.values()].sort((a, b) => standing(a) - standing(b));
  const label = [...above, node.uri === ROOT ? ROOT : names(node.uri).at(-1) + (node.file ? "" : "/")];
  if (!node.noted && children.length === 1 && !children[0].file) return branch(children[0], label, context);

  // A search may touch hundreds of files. Those that lost wait behind a button, and so do long runs of directories.
  const draw = (child) => branch(child, [], context),
    others = children.filter((child) => !matters(child));
  const losers = others.filter((child) => child.file).map(draw);
  const toggle =
    losers.length > 0 &&
    h(
      "button.tag.plain",
      { type: "button", onclick: () => reveal(losers[0].hidden) },
      `+${several(losers.length, "file")}`,
    );
  function reveal(open) {
    toggle.ariaExpanded = String(open);
    for (const item of losers) item.hidden = !open;
  }
  if (toggle) reveal(false);
  const run = (directories, fate) =>
    directories.length <= 3
      ? directories.map(draw)
      : h(
          directories[0].walked ? "li.walked" : "li",
          h("details", h("summary", `${directories.length} more ${fate}`), h("ul", directories.map(draw))),
        );
  return h(
    node.walked ? "li.walked" : "li",
    row(node, label, toggle, context),
    children.length > 0 &&
      h(
        "ul",
        children.filter(matters).map(draw),
        losers,
        run(
          others.filter((child) => child.walked),
          "opened, with no hit",
        ),
        run(
          others.filter((child) => !child.walked && !child.file),
          "not opened",
        ),
      ),
  );
}

function row(node, label, toggle, { best, fields }) {
  const kind = node.place ? "hit" : node.file ? "candidate" : node.opened ? "opened" : node.passed ? "passed" : "way";
  return h(
    `div.node.${kind}${node.asked || node.parted ? ".asked" : ""}`,
    node.place ? h("span.place", h("span.unseen", "Hit "), node.place) : h("span.dot"),
    h(
      "span.label",
      link(
        "browse",
        { uri: node.uri },
        label.map((name) => h("bdi", name)),
      ),
      node.scope && tag("scope"),
      node.start && tag("start", "info"),
      node.opened && tag(`opened ${ordinal(node.opened)}`, "good"),
      node.passed ? tag("passed over") : node.start && !node.opened && tag("no candidate left"),
      node.parted && tag("the ways part here", "warn"),
      node.asked && tag("your file", "warn"),
      toggle,
      node.reranked !== undefined && tag(`reranker ${node.reranked.toFixed(2)}`),
      kind === "candidate" && !node.asked && h("small", link("search", { ...fields, why: node.uri }, "why not?")),
    ),
    Number.isFinite(node.score) && [
      bar(node.file ? node.score / best : node.score),
      h("span.figure", node.score.toFixed(2)),
    ],
  );
}

const ORDINALS = new Intl.PluralRules("en", { type: "ordinal" });
const ordinal = (number) => number + ({ one: "st", two: "nd", few: "rd" }[ORDINALS.select(number)] ?? "th");
