// Cluster: traffic, shards, actors and jobs, drawn again every few seconds.
import { caller, get } from "./api.js";
import {
  ago,
  bar,
  bytes,
  card,
  count,
  duration,
  empty,
  field,
  form,
  go,
  h,
  heading,
  href,
  later,
  link,
  pager,
  path,
  several,
  table,
  tag,
  whole,
} from "./dom.js";
import { traffic } from "./traffic.js";

const SECONDS = 3,
  SHARDS = 16;
const KINDS = { warm: "good", completed: "good", warming: "info", running: "info", silent: "bad", failed: "bad" };

export function cluster(fields) {
  const pause = h("input", { type: "checkbox" }),
    live = (load) => later(load, SECONDS, () => pause.checked);
  return [
    h(
      "div.toolbar",
      heading("Cluster", "Where the time goes, and what is still to do."),
      h("label.button", pause, "Pause updates"),
    ),
    live(traffic()),
    (caller.role === "root" || caller.auth_mode === "trusted") && accounts(fields),
    live(() => layout(fields.account, whole(fields.offset))),
    live(jobs),
  ];
}

const accounts = (fields) =>
  form(
    ({ account }) => go("cluster", { account }),
    h(
      "div.card.question",
      h(
        "div.row",
        field("Shards of the account", { name: "account", value: fields.account, placeholder: caller.account_id }),
      ),
    ),
  );

async function layout(account = caller.account_id ?? "default", offset) {
  if (caller.auth_mode === "api_key" && caller.role !== "root") {
    return card(
      "Shards",
      null,
      empty(
        "This key cannot see shards, replicas or nodes.",
        "They serve every account, so they need ",
        link("key", {}, "the root key"),
        ".",
      ),
    );
  }
  const { shards, actors, nodes, gateways, record } = await get(
    "system/cluster",
    { account_id: account },
    { asRoot: true },
  );
  const largest = Math.max(...shards.map((shard) => shard.passages)),
    total = shards.reduce((sum, shard) => sum + shard.passages, 0);
  const colour = (shard) => `part-${shard.group % 5}`,
    address = (id) => nodes.find((node) => node.id === id)?.address;
  const replica = ({ state, lag }) =>
    state === "warm" ? tag(lag ? `${count(lag)} behind` : "current", lag ? "warn" : "good") : tag(state, KINDS[state]);
  const shown = shards.slice(offset, offset + SHARDS);
  const whose = caller.auth_mode === "dev" ? "" : ` of the account ${account}`;
  return [
    card(
      "Shards",
      `${several(total, "passage")}${whose} in ${several(shards.length, "shard")} · log at record ${count(record)}`,
      total > 0 &&
        h(
          "div.map",
          { "aria-hidden": "true" },
          shards.map((shard, index) =>
            h(
              `span.${colour(shard)}`,
              { "--grow": shard.passages, title: shard.start },
              shard.passages > total / 30 && index + 1,
            ),
          ),
        ),
      table(
        ["Shard", "Holds the tree from", "Size", "Passages#", "Group#", "Replicas"],
        shown.map((shard, index) => [
          [h(`span.swatch.${colour(shard)}`), offset + index + 1],
          path(shard.start),
          bar(shard.passages / largest),
          count(shard.passages),
          shard.group,
          actors.filter((actor) => actor.group === shard.group).map(replica),
        ]),
      ),
      pager("Shards", offset, shown.length, SHARDS, shards.length > offset + SHARDS, (to) =>
        href("cluster", { account, offset: to }),
      ),
    ),
    h(
      "div.columns.uneven",
      card(
        "Actors",
        "Lag is in records of the log",
        table(
          ["Role", "State", "Node", "Memory#", "Lag#"],
          actors.map((actor) => [
            actor.group === null ? actor.role : `${actor.role}, group ${actor.group}`,
            tag(actor.state, KINDS[actor.state]),
            address(actor.node),
            actor.memory && bytes(actor.memory),
            count(actor.lag),
          ]),
        ),
      ),
      card(
        "Nodes",
        several(gateways, "gateway"),
        table(
          ["Address", "CPUs#", "GPUs#"],
          nodes.map((node) => [h("code", node.address), node.cpus, node.gpus]),
        ),
      ),
    ),
  ];
}

async function jobs() {
  if (caller.role === "root") {
    return card(
      "Jobs",
      null,
      empty(
        "The root key cannot see jobs.",
        "They name users' files, so each ",
        link("key", {}, "user"),
        " sees their own.",
      ),
    );
  }
  const [status, ...lists] = await Promise.all([
    get("system/status"),
    ...["running", "failed", ""].map((status) => get("tasks", { status, limit: 15 })),
  ]);
  const tasks = [...new Map(lists.flat().map((task) => [task.task_id, task])).values()];
  // Each of these costs the worker a pass over what is pending, so only the newest are asked about.
  const working = tasks.filter((task) => task.stage === "embedding").slice(0, 5);
  const progressAt = (uri) => get("system/status", { uri }).then(embedded);
  const done = await Promise.all(working.map((task) => progressAt(task.resource_id)));
  const bulk = await Promise.all(
    status.ingesting
      .slice(0, 5)
      .map(async (uri) => [
        "bulk ingest",
        [link("browse", { uri }, path(uri)), await progressAt(uri)],
        tag("running", "info"),
        "",
        "",
      ]),
  );
  const summaries = status.queues.Semantic;
  const rows = tasks.map((task) => [
    task.task_type.replaceAll("_", " "),
    [
      link("browse", { uri: task.resource_id }, path(task.resource_id)),
      done[working.indexOf(task)],
      troubles([task.error, ...(task.result?.errors ?? [])]),
    ],
    tag(task.stage, KINDS[task.status]),
    task.status !== "running" && duration(task.processing_seconds * 1000),
    ago(task.created_at_iso),
  ]);
  return card(
    "Jobs",
    "Yours: running, failed, then the newest",
    h(
      "div.queues",
      embedded(status),
      progress(
        "Summaries made",
        summaries.processed,
        summaries.processed + summaries.pending + summaries.error_count,
        summaries,
      ),
    ),
    bulk.length + rows.length
      ? table(["Job", "On", "Stage", "Took#", "Began#"], [...bulk, ...rows])
      : empty("No jobs.", "Imports and commits appear here."),
  );
}

const embedded = ({ passages, pending_passages: pending, queues }) =>
  progress("Passages embedded", passages - pending, passages, queues.Embedding);

function progress(name, done, total, { errors, error_count: failed, waiting_for: waiting }) {
  return h(
    "div.progress",
    h(
      "p",
      name,
      h("span.muted", ` ${count(done)} of ${count(total)} `),
      failed > 0 && tag(`${count(failed)} failed`, "bad"),
    ),
    bar(total ? done / total : 0),
    troubles([waiting, ...errors.map((error) => error.message)]),
  );
}

function troubles(messages) {
  const said = messages.filter(Boolean);
  return [
    said.slice(0, 3).map((message) => h("p.bad", message)),
    said.length > 3 && h("p.muted", `and ${said.length - 3} more`),
  ];
}
