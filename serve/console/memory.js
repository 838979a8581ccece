// Memory: what is remembered, where it came from, and what each commit changed. One can be corrected or forgotten.
import { ask, get, read, remove, unlessMissing, write } from "./api.js";
import {
  ago,
  card,
  empty,
  failure,
  fill,
  form,
  go,
  h,
  heading,
  href,
  later,
  link,
  names,
  pager,
  path,
  say,
  several,
  table,
  tabs,
  tag,
  whole,
} from "./dom.js";
import { dropAnswers } from "./search.js";

const HOME = "viking://~",
  SHOWN = 50;
const RECORD = "/messages.jsonl"; // It has a commit's time. Its directory's changes when a memory is forgotten.
const ARCHIVE = /^viking:\/\/(~|user\/[^/]+)\/(peers\/[^/]+\/)?sessions\/[^/]+\/history\/[^/]+$/;
const glob = (pattern, more) => ask("search/glob", { uri: HOME, pattern, extra_fields: ["abstract"], ...more });
const commitOf = (archive) =>
  link("memory", { commit: archive }, h("bdi", names(archive).at(-3)), ` · commit ${whole(archive.match(/\d*$/)[0])}`);
const changesOf = async (archive) =>
  JSON.parse(await unlessMissing(read({ uri: `${archive}/memory_diff.json` })))?.changes;

export function memory(fields) {
  const back = link("memory", {}, "← All memories");
  if (fields.uri) return [heading("A memory", back), later(() => one(fields.uri))];
  if (fields.commit) return [heading("A commit", back), later(() => commit(fields.commit))];
  return [
    heading("Memory", "What is remembered of your conversations."),
    h(
      "div.columns.uneven",
      later(() => remembered(fields)),
      later(() => commits(fields)),
    ),
  ];
}

async function remembered(fields) {
  const offset = whole(fields.offset),
    kind = fields.kind?.match(/^\w+$/)?.[0];
  const pattern = `{memories,agent/memories,peers/*/memories}/**/${kind ? `${kind}/**/` : ""}*`;
  const [stats, found] = await Promise.all([get("stats/memories"), glob(pattern, { offset, node_limit: SHOWN })]);
  const kinds = Object.entries(stats.by_category).filter(([name, number]) => number && name !== "other");
  const files = found.matches.filter((each) => !each.isDir);
  const item = ({ uri, abstract, modTime }) =>
    h(
      "li",
      link("memory", { uri }, h("bdi", abstract || names(uri).at(-1))),
      h("p.muted", h("bdi", names(uri).slice(2, -1).join("/")), " · ", ago(modTime)),
    );
  return card(
    "Remembered",
    several(stats.total_memories, "memory", "memories"),
    kinds.length > 0 &&
      h(
        "div.padded",
        tabs("Kind", [
          ["All", href("memory"), !kind],
          ...kinds.map(([name, number]) => [`${name} ${number}`, href("memory", { kind: name }), name === kind]),
        ]),
      ),
    files.length
      ? h("ul.items", files.map(item))
      : empty("Nothing is remembered yet.", "Memories are made when a session is committed."),
    pager("Memories", offset, found.count, SHOWN, found.has_more, (to) => href("memory", { ...fields, offset: to })),
  );
}

async function commits(fields) {
  const all = (end) => glob(`{sessions,peers/*/sessions}/*/history/*${end}`, { node_limit: 100_000, extra_fields: [] });
  const [archives, records] = await Promise.all([all("/"), all(RECORD)]);
  const times = new Map(records.matches.map(({ uri, modTime }) => [uri, modTime]));
  const matches = archives.matches.map(({ uri, modTime }) => ({ uri, modTime: times.get(uri + RECORD) ?? modTime }));
  const offset = whole(fields.commits),
    shown = matches.sort((a, b) => b.modTime.localeCompare(a.modTime)).slice(offset, offset + SHOWN);
  return card(
    "Commits",
    "Newest first",
    shown.length
      ? table(
          ["Conversation", "When#"],
          shown.map(({ uri, modTime }) => [commitOf(uri), ago(modTime)]),
        )
      : empty("No commits yet.", "An agent commits a session with ", h("code", "commit_session"), "."),
    pager("Commits", offset, shown.length, SHOWN, matches.length > offset + SHOWN, (to) =>
      href("memory", { ...fields, commits: to }),
    ),
  );
}

async function commit(archive) {
  if (!ARCHIVE.test(archive)) return empty("That is not a commit.", "A commit is a directory in a session's history.");
  const transcript = `${archive}/transcript.md`;
  const [{ modTime }, changes, said] = await Promise.all([
    unlessMissing(get("fs/stat", { uri: archive + RECORD })).then((found) => found ?? get("fs/stat", { uri: archive })),
    changesOf(archive),
    unlessMissing(read({ uri: transcript, limit: 500 })),
  ]);
  return [
    h("div.location", h("span.crumbs", commitOf(archive)), h("span.muted", ago(modTime))),
    h(
      "div.columns",
      card(
        "What it changed",
        changes && several(changes.length, "change"),
        changes?.length
          ? h("ul.items", changes.map(change))
          : changes
            ? empty("It changed no memory.")
            : empty(
                "There is no record.",
                "Its memories are still being made, or one was forgotten, which erases the record.",
              ),
      ),
      card(
        "Conversation",
        said && link("browse", { uri: transcript }, "The whole transcript"),
        said ? h("div.padded.turns", said.split("\n").map(turn)) : empty("It has no transcript."),
      ),
    ),
  ];
}

function turn(line) {
  const [, speaker, words] = line.match(/^(?:(user|assistant|tool): |# )?(.*)$/s);
  return [h("span.muted", speaker), h(line.startsWith("# ") ? "h3" : "p.prose", words)];
}

const ACTIONS = {
  create: ["created", "good"],
  merge: ["merged", "info"],
  replace: ["replaced", "warn"],
  skip: ["already known"],
};
function change({ action, uri, before, after }) {
  return h(
    "li",
    h("div.title", tag(...ACTIONS[action]), link("memory", { uri }, path(uri))),
    action === "skip"
      ? h("p.prose", after.trim())
      : [before.map((old) => h("del.prose", old.text.trim())), h("ins.prose", after.trim())],
  );
}

async function one(given) {
  const { uri, context_type: type, attrs } = await get("fs/attrs", { uri: given });
  if (type !== "memory" || !attrs.sources)
    return empty("That is not a memory.", link("browse", { uri }, "Open it in Browse"));
  const stored = await read({ uri, with_meta: true });
  let version = stored.timestamp_version;
  const problem = h("div");
  const attempt = (action) => action().then(dropAnswers, (error) => fill(problem, failure(error, false)));

  const correct = ({ content }) =>
    attempt(async () => {
      const saved = await write({ uri, content, expected_timestamp_version: version }).catch(
        (error) => error.status !== 409 && Promise.reject(error),
      );
      if (!saved)
        throw new Error(
          "Not saved: this memory has changed since you opened it. Copy your text, and reload to see the change.",
        );
      version = (await saved.json()).result.timestamp_version;
      fill(problem, h("p.good", { role: "status" }, "Saved."));
    });

  const forget = () =>
    attempt(async () => {
      dialog.close();
      await remove(uri);
      say("Forgotten.");
      if (problem.isConnected) go("memory");
    });

  const dialog = h(
    "dialog",
    { "aria-labelledby": "forget-title" },
    h(
      "div.stack",
      h("h2", { id: "forget-title" }, "Forget this memory?"),
      h("p", "It is erased from your conversations too, with its history. This cannot be undone."),
      h(
        "div.actions",
        h("button", { onclick: () => dialog.close() }, "Keep it"),
        h("button.danger", { onclick: forget }, "Forget it"),
      ),
    ),
  );
  const archives = [...new Map(attrs.sources.map((source) => [source.archive_uri, source.created_at]))];
  return [
    h(
      "div.location",
      h("span.crumbs", link("browse", { uri }, path(uri))),
      h("span.muted", `Used ${several(attrs.uses, "time")}`),
    ),
    h(
      "div.columns.uneven",
      card(
        "What is remembered",
        attrs.tags.map((each) => tag(each)),
        form(
          correct,
          h(
            "div.padded.stack",
            h("textarea", {
              id: "content",
              name: "content",
              rows: 6,
              required: true,
              "aria-label": "The memory's text",
              value: stored.content,
            }),
            problem,
            h(
              "div.actions",
              h("button.primary", { id: "save" }, "Save correction"),
              h("button.danger", { type: "button", onclick: () => dialog.showModal() }, "Forget…"),
            ),
          ),
        ),
      ),
      card(
        "Where it came from",
        null,
        archives.length
          ? table(
              ["Conversation", "Said#"],
              archives.map(([archive, time]) => [commitOf(archive), ago(time)]),
            )
          : empty("From no conversation.", "It was written as a file."),
      ),
    ),
    dialog,
  ];
}
