// Draws the view that the address names. All state is in the part after #, which is never sent to a server.
import { caller, identify, leave } from "./api.js";
import { browse } from "./browse.js";
import { cluster } from "./cluster.js";
import { empty, failure, fill, heading, link } from "./dom.js";
import { key, whoIsCalling } from "./key.js";
import { memory } from "./memory.js";
import { search } from "./search.js";

const VIEWS = new Map(Object.entries({ search, browse, memory, cluster, key }));
const main = document.querySelector("main");
let shown, focused; // The view, and the id of what had the focus before it was drawn again.

function contents(name, fields) {
  if (!VIEWS.has(name))
    return [heading("Not found"), empty("There is no such view.", link("search", {}, "Go to Search"))];
  if (caller.auth_mode !== "dev" && !caller.role) return key();
  if (caller.role === "root" && name !== "cluster" && name !== "key") {
    const cure = caller.auth_mode === "trusted" ? "Name an account and a user" : "Enter a user's key";
    return [
      heading("No data for root"),
      empty(
        "The root key runs the cluster, and reads no one's data.",
        link("key", {}, cure),
        " to search, browse and see memories, or open ",
        link("cluster", {}, "Cluster"),
        ".",
      ),
    ];
  }
  return VIEWS.get(name)(fields);
}

function draw() {
  const [, named, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s),
    name = named || "search";
  leave();
  focused = name === shown && document.activeElement.id;
  shown = name;
  fill(main, contents(name, Object.fromEntries(new URLSearchParams(query))));
  fill(document.getElementById("caller"), whoIsCalling());
  for (const tab of document.querySelectorAll(".top nav a")) tab.ariaCurrent = tab.hash === `#/${name}` ? "page" : null;
  document.title = `${main.querySelector("h1").textContent} · viking-ray`;
  (main.querySelector("[data-focus]") ?? main.querySelector("h1")).focus({ preventScroll: true });
  scrollTo(0, 0);
  refocus();
}

function refocus() {
  if (focused && document.activeElement.matches("h1, [data-focus]"))
    document.getElementById(focused)?.focus({ preventScroll: true });
}

async function start() {
  try {
    await identify();
  } catch (error) {
    addEventListener("hashchange", start, { once: true });
    return fill(main, heading("No connection"), failure(error));
  }
  addEventListener("hashchange", draw);
  main.addEventListener("filled", refocus);
  draw();
}

start();
