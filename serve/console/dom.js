// What the views are built from. A string only ever becomes a text node or an attribute's value.
import { stay } from "./api.js";

// Characters that would reorder the text around them, or hide in it, are shown by their number.
const UNSEEN = /[\0-\x08\x0b\x0e-\x1f\x7f\u202a-\u202e\u2066-\u2069]/g;
const visible = (text) =>
  String(text).replace(UNSEEN, (char) => `⟨U+${char.charCodeAt(0).toString(16).toUpperCase().padStart(4, "0")}⟩`);
const isSomething = (value) => value !== undefined && value !== null && value !== false;

// h("a.tag", { href }, "text", [more]). Attributes may be left out. Those named --so are CSS variables.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes).filter(([, value]) => isSomething(value))) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (name === "value") element.value = value;
    else element.setAttribute(name, visible(value));
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  const nodes = children.flat(Infinity).filter(isSomething);
  element.replaceChildren(...nodes.map((child) => (child instanceof Node ? child : visible(child))));
  return element;
}

// Every link is to a view, so no stored text can choose its scheme or host.
export function href(view, fields = {}) {
  const query = String(new URLSearchParams(Object.entries(fields).filter(([, value]) => value)));
  return `#/${view}${query && "?"}${query.replaceAll("%2F", "/").replaceAll("%3A", ":")}`;
}
export const link = (view, fields, ...children) => h("a", { href: href(view, fields) }, children);
export const redraw = () => dispatchEvent(new Event("hashchange"));
export function go(view, fields) {
  const before = location.href;
  location.hash = href(view, fields);
  if (location.href === before) redraw();
}

export const say = (text) => fill(document.getElementById("said"), text);
export const heading = (title, lead) => h("div.heading", h("h1", { tabindex: -1 }, title), lead && h("p.muted", lead));
export const card = (title, aside, ...body) =>
  h("section.card", { "aria-label": title }, h("header", h("h2", title), aside && h("div.aside", aside)), body);
export const empty = (title, ...advice) => h("div.empty", h("strong", title), h("p", advice));
export const tag = (text, kind = "plain") => h(`span.tag.${kind}`, text);
export const bar = (share) => h("span.bar", { "--share": Math.min(Math.max(share || 0, 0), 1) });
export const field = (label, attributes) =>
  h(
    "label.field",
    h("span", label),
    h("input", { id: attributes.name, autocomplete: "off", spellcheck: "false", ...attributes }),
  );

export const form = (submit, ...children) =>
  h(
    "form",
    { onsubmit: (event) => (event.preventDefault(), submit(Object.fromEntries(new FormData(event.target)))) },
    children,
  );

// A column whose name ends in # holds numbers.
export function table(columns, rows) {
  const kind = (number) => (columns[number].endsWith("#") ? ".number" : "");
  const head = h(
    "tr",
    columns.map((name, number) => h(`th${kind(number)}`, { scope: "col" }, name.replace("#", ""))),
  );
  const body = rows.map((cells) =>
    h(
      "tr",
      cells.map((cell, number) => h(`td${kind(number)}`, cell)),
    ),
  );
  return h("div.scroll", h("table", h("thead", head), h("tbody", body)));
}

export const tabs = (label, choices) =>
  h(
    "nav.tabs",
    { "aria-label": label },
    choices.map(([text, to, current], number) =>
      h("a", { id: `${label}-${number}`, href: to, "aria-current": current && "true" }, text),
    ),
  );

export function pager(noun, offset, shown, size, more, at) {
  const step = (text, to, open) =>
    h("a.button", { id: `${noun}-${text}`, href: open && at(to), "aria-disabled": !open && "true" }, text);
  return (
    (offset > 0 || more) &&
    h(
      "nav.pager",
      { "aria-label": `Pages of ${noun.toLowerCase()}` },
      h("span.muted", shown ? `${noun} ${count(offset + 1)} to ${count(offset + shown)}` : "Past the end"),
      step("Previous", Math.max(offset - size, 0), offset > 0),
      step("Next", offset + size, more),
    )
  );
}

// Text with line numbers. The lines from `marked[0]` to `marked[1]` stand out.
export const lines = (text, first, marked = []) =>
  h(
    "div.lines",
    text
      .replace(/\n$/, "")
      .split("\n")
      .map((line, index) =>
        h(
          first + index >= marked[0] && first + index <= marked[1] ? "div.marked" : "div",
          { "data-line": first + index },
          h(
            "span",
            line.length > 5000 ? `${line.slice(0, 5000)}… and ${count(line.length - 5000)} more characters` : line,
          ),
        ),
      ),
  );

export const failure = (error, again = true) =>
  h(
    "div.failure",
    { role: "alert" },
    h("p", error.message),
    error.status === 401
      ? h("a.button", { href: href("key") }, "Enter a key")
      : again && !(error.status < 429) && h("button", { type: "button", onclick: redraw }, "Try again"),
  );

// A place that is filled when `load` answers. It belongs to one visit, so a late answer lands on no later page.
// With `seconds`, it is loaded again so often, unless `paused()` or the reader is in it.
export function later(load, seconds, paused) {
  const place = h("div.later", { "aria-busy": "true" }, h("div.loading", h("span.unseen", "Loading")));
  const signal = stay();
  (async () => {
    do {
      if (place.ariaBusy || !(document.hidden || paused())) {
        const content = await load().catch(failure);
        const scrolled = [...place.querySelectorAll(".scroll")].map((each) => each.scrollLeft);
        if (!place.contains(document.activeElement)) fill(place, content).ariaBusy = null;
        place.querySelectorAll(".scroll").forEach((each, index) => (each.scrollLeft = scrolled[index]));
        if (!seconds) place.dispatchEvent(new Event("filled", { bubbles: true }));
      }
    } while (seconds && (await new Promise((wake) => setTimeout(wake, seconds * 1000, true))) && !signal.aborted);
  })();
  return place;
}

export const ROOT = "viking://";
export const names = (uri) => uri.replace(ROOT, "").split("/").filter(Boolean);
export const uriOf = (path) => ROOT + path.join("/");
export const nameOf = (uri) => names(uri).at(-1) ?? ROOT;
export const path = (uri) =>
  h(
    "span.path",
    h(
      "span.muted",
      names(uri)
        .slice(0, -1)
        .map((name) => [h("bdi", name), "/"]),
    ),
    h("bdi", nameOf(uri)),
  );

export const whole = (text) => Math.max(parseInt(text) || 0, 0);
export const count = (number) => number.toLocaleString("en");
export const several = (number, noun, plural = `${noun}s`) => `${count(number)} ${number === 1 ? noun : plural}`;
export const duration = (ms) => (ms >= 1000 ? `${(ms / 1000).toFixed(1)} s` : `${ms.toFixed(ms < 100 ? 1 : 0)} ms`);
export function bytes(size) {
  const power = Math.floor(Math.log2(size || 1) / 10);
  return `${(size / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
export function ago(iso) {
  const time = new Date(iso),
    seconds = (Date.now() - time) / 1000;
  const [size, unit] =
    [
      [86400, "day"],
      [3600, "hour"],
      [60, "minute"],
    ].find(([size]) => seconds >= size) ?? [];
  const text = unit ? `${several(Math.floor(seconds / size), unit)} ago` : "just now";
  return +time > 0 && h("time", { datetime: iso, title: time.toLocaleString() }, text);
}
