// Search: the hits beside their trajectory, for a new query or a kept one.
import { ask, get, read } from "./api.js";
import {
  ago,
  card,
  duration,
  empty,
  field,
  form,
  go,
  h,
  heading,
  href,
  later,
  lines,
  link,
  path,
  say,
  several,
  table,
  tag,
  whole,
} from "./dom.js";
import { trajectory } from "./trajectory.js";
import { verdict } from "./why.js";

// The fields of a kept request that have no box. A link carries them as JSON in `with`.
const FILTERS = [
  "target_uri",
  "context_type",
  "level",
  "tags",
  "since",
  "until",
  "time_field",
  "filter",
  "score_threshold",
];
const filtersOf = (request) => Object.fromEntries(Object.entries(request).filter(([name]) => FILTERS.includes(name)));

// Going back shows the answer that was seen, and adds nothing to the kept searches.
const answers = new Map();
export const dropAnswers = () => answers.clear();

export function search(fields) {
  if (fields.kept) return [heading("Kept search"), later(() => kept(fields.kept))];
  return [
    heading("Search", "See what an agent would be given, and how retrieval got there."),
    question(fields),
    later(fields.q || fields.with ? () => found(fields) : recent),
  ];
}

function question(fields) {
  const submit = (given) => (dropAnswers(), go("search", { ...given, with: fields.with }));
  return form(
    submit,
    h(
      "div.card.question",
      h(
        "div.row",
        h("input.query", {
          id: "q",
          name: "q",
          type: "search",
          value: fields.q,
          "data-focus": !fields.q,
          autocomplete: "off",
          "aria-label": "Query",
          placeholder: "Ask in your own words",
        }),
        h("button.primary", { id: "find" }, "Search"),
      ),
      h(
        "div.row",
        field("Within", { name: "in", value: fields.in, placeholder: "viking://" }),
        field("Why not this file?", { name: "why", value: fields.why, placeholder: "viking://resources/…" }),
        field("Hits", { name: "limit", value: fields.limit, type: "number", min: 1, max: 100, placeholder: 10 }),
      ),
      fields.with &&
        h("p.muted", "Also: ", h("code", fields.with), " ", link("search", { ...fields, with: "" }, "Remove")),
    ),
  );
}

async function found(fields) {
  const { q: query, in: scope, why } = fields,
    asked = href("search", fields);
  const filters = filtersOf(
    await new Response(fields.with || "{}").json().catch(() => {
      throw Object.assign(new Error("This link's filters are damaged. Remove them."), { status: 400 });
    }),
  );
  const request = {
    query,
    why,
    limit: Math.min(whole(fields.limit) || 10, 100),
    ...filters,
    ...(scope && { target_uri: scope }),
  };
  const answer = answers.get(asked) ?? (await ask("search/find", { ...request, include_provenance: true }));
  answers.set(asked, answer);
  if (answers.size > 20) answers.delete(answers.keys().next().value);
  const hits = [...answer.memories, ...answer.resources, ...answer.skills].sort((a, b) => b.score - a.score);
  say(`${several(hits.length, "hit")}. ${answer.why?.explanation ?? ""}`);
  const trace = answer.provenance?.[0].thinking_trace;
  return [
    answer.warnings?.map((warning) => h("p.notice", warning)),
    answer.why && verdict(answer.why),
    h("div.columns", listed(hits), trace && trajectory(trace, request.target_uri, hits, fields, answer.why)),
  ];
}

async function kept(id) {
  const {
    request,
    hits,
    trajectory: trace,
    time,
    milliseconds,
    mode,
  } = await get(`search/history/${encodeURIComponent(id)}`);
  const { target_uri: scopes = [], ...others } = filtersOf(request);
  const filters = scopes.length > 1 ? { ...others, target_uri: scopes } : others;
  const fields = {
    q: request.query,
    in: scopes.length === 1 ? scopes[0] : "",
    limit: request.node_limit ?? request.limit,
    with: Object.keys(filters).length ? JSON.stringify(filters) : "",
  };
  const again = h("a.button", { href: href("search", fields), onclick: dropAnswers }, "Run it again");
  const reason =
    mode === "context"
      ? "A search in context mode is kept without one."
      : "The server was busy, and kept the hits alone.";
  return [
    question(fields),
    h(
      "div.notice",
      h(
        "p",
        "As it was answered ",
        ago(time),
        `, in ${duration(milliseconds)}. The passages are those lines as they are now.`,
      ),
      trace && again,
    ),
    h(
      "div.columns",
      listed(hits),
      trace
        ? trajectory(trace, scopes, hits, fields)
        : card("Trajectory", null, empty("No trajectory was kept.", reason, h("br"), again)),
    ),
  ];
}

async function recent() {
  const searches = await get("search/history");
  const rows = searches.map((each) => [
    [
      link("search", { kept: each.id }, h("bdi", each.query || "(filters alone)")),
      " ",
      each.mode === "context" && tag("context"),
    ],
    each.total || tag("none", "warn"),
    duration(each.milliseconds),
    ago(each.time),
  ]);
  return card(
    "Recent searches",
    "Yours and your agents', for an hour",
    rows.length
      ? table(["Query", "Hits#", "Took#", "When#"], rows)
      : empty("No searches yet.", "What you or your agents ask will appear here, with its trajectory."),
  );
}

function listed(hits) {
  return card(
    "Hits",
    several(hits.length, "result"),
    hits.length
      ? h("ol.hits", hits.map(hit))
      : empty("Nothing was found.", "Widen the scope, or name the file that you expected under “Why not this file?”."),
  );
}

// A kept hit has `lines` and no text.
function hit({ uri, score, passage, lines: span, abstract, match_reason: reason, context_type: kind }, index) {
  const [first, last] = passage ? [passage.start_line, passage.end_line] : (span ?? []);
  const now = async () => lines(await read({ uri, offset: first - 1, limit: last - first + 1 }), first);
  return h(
    "li",
    h(
      "div.title",
      h("span.place", index + 1),
      link("browse", { uri, lines: first && `${first}-${last}` }, path(uri)),
      h("span.score", { title: "The evidence for this hit, from 0 to 1" }, score.toFixed(2)),
    ),
    h(
      "p.muted",
      [
        kind !== "resource" && kind,
        first && (first < last ? `lines ${first}–${last}` : `line ${first}`),
        passage?.page && `page ${passage.page}`,
        reason,
      ]
        .filter(Boolean)
        .join(" · "),
    ),
    h("div.passage", passage ? lines(passage.text, first) : span ? later(now) : abstract && h("p.prose", abstract)),
  );
}
