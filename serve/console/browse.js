// Browse: a directory or a file at L0, L1 or L2. Only one page of entries or lines is ever asked for.
import { ask, get, read } from "./api.js";
import {
  ROOT,
  ago,
  bytes,
  card,
  empty,
  form,
  go,
  h,
  heading,
  href,
  later,
  lines,
  link,
  nameOf,
  names,
  pager,
  several,
  table,
  tabs,
  uriOf,
  whole,
} from "./dom.js";

const ENTRIES = 100,
  LINES = 500;
const LEVELS = ["L0 Abstract", "L1 Overview", "L2 Contents"];
const SUMMARIES = [".abstract.md", ".overview.md"];

export function browse(fields) {
  return [
    heading("Browse"),
    later(async () => {
      const entry = await get("fs/stat", { uri: fields.uri ?? ROOT }),
        { uri, isDir } = entry;
      const level = ["0", "1", "2"].includes(fields.level) ? Number(fields.level) : isDir ? 0 : 2;
      return [
        h("div.location", crumbs(uri), h("span.muted", isDir ? several(entry.count, "file") : bytes(entry.size))),
        h(
          "div.toolbar",
          tabs(
            "Level",
            LEVELS.map((text, number) => [text, href("browse", { uri, level: String(number) }), number === level]),
          ),
          h(
            "a.button",
            { href: href("search", isDir ? { in: uri } : { why: uri }) },
            isDir ? "Search here" : "Why not this file?",
          ),
        ),
        level < 2 && later(() => summary(entry, level)),
        isDir ? entries({ ...fields, uri }) : level === 2 && later(() => text({ ...fields, uri })),
      ];
    }),
  ];
}

function crumbs(uri) {
  const path = names(uri);
  return h(
    "nav.crumbs",
    { "aria-label": "Path" },
    link("browse", {}, ROOT),
    path.map((name, depth) => [
      depth > 0 && "/",
      link("browse", { uri: uriOf(path.slice(0, depth + 1)) }, h("bdi", name)),
    ]),
  );
}

async function summary({ uri, isDir }, level) {
  const said = await get(level ? "content/overview" : "content/abstract", { uri });
  const paragraphs = said
    .split("\n")
    .filter(Boolean)
    .map((line) =>
      line.startsWith("## ")
        ? h("h3", line.slice(3))
        : line.startsWith("- ")
          ? h("p.prose.point", line.slice(2))
          : h("p.prose", line),
    );
  return card(
    level ? "Overview" : "Abstract",
    !isDir && "Of the directory that holds this file",
    h("div.padded.summary", paragraphs),
  );
}

function entries(fields) {
  const filter = form(
    ({ name }) => go("browse", { ...fields, name, offset: 0 }),
    h("input", {
      id: "name",
      name: "name",
      type: "search",
      value: fields.name,
      autocomplete: "off",
      "aria-label": "Name contains",
      placeholder: "Name contains…",
    }),
  );
  return card(
    "Entries",
    filter,
    later(async () => {
      const offset = whole(fields.offset),
        [found, more] = await (fields.name ? named : listed)(fields, offset);
      const rows = found.map((entry) => [
        h(
          entry.isDir ? "a.entry.directory" : "a.entry",
          { href: href("browse", { uri: entry.uri, level: entry.isDir && fields.level }) },
          h("bdi", entry.name),
          entry.isDir && "/",
        ),
        h("span.clamp", entry.abstract),
        entry.isDir ? several(entry.count, "file") : bytes(entry.size),
        ago(entry.modTime),
      ]);
      return [
        rows.length
          ? table(["Name", "Abstract", "Size#", "Changed#"], rows)
          : fields.name
            ? empty("No name here contains that.", "Case matters.")
            : empty("Nothing here.", "Import a folder with ", h("code", "viking-ray add FOLDER"), "."),
        pager("Entries", offset, rows.length, ENTRIES, more, (to) => href("browse", { ...fields, offset: to })),
      ];
    }),
  );
}

async function listed({ uri }, offset) {
  const found = await get("fs/ls", { uri, offset, limit: ENTRIES + 1, show_all_hidden: true, extra_fields: "count" });
  const own = found.filter((entry) => !SUMMARIES.includes(entry.name));
  return [own.slice(0, ENTRIES), own.length > ENTRIES];
}

async function named({ uri, name }, offset) {
  const literal = name.replace(/[*?[]/g, "[$&]").replace(/[{}\\]/g, "?");
  const found = await ask("search/glob", {
    uri,
    pattern: `*${literal}*`,
    offset,
    node_limit: ENTRIES,
    extra_fields: ["abstract"],
  });
  return [found.matches, found.has_more];
}

async function text(fields) {
  const marked = fields.lines?.split("-").map(whole) ?? [];
  const offset = fields.offset ? whole(fields.offset) : Math.max((marked[0] ?? 0) - 100, 0);
  const shown = (await read({ uri: fields.uri, offset, limit: LINES + 1 })).split(/(?<=\n)/).filter(Boolean);
  const body = lines(shown.slice(0, LINES).join(""), offset + 1, marked);
  requestAnimationFrame(() => body.querySelector(".marked")?.scrollIntoView({ block: "center" }));
  return card(
    nameOf(fields.uri),
    null,
    shown.length ? body : empty("No text here."),
    pager("Lines", offset, Math.min(shown.length, LINES), LINES, shown.length > LINES, (to) =>
      href("browse", { ...fields, offset: String(to) }),
    ),
  );
}
