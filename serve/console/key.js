// Takes a key. It stays in this tab's sessionStorage, and goes out in a header alone.
import { caller, credentials, identify } from "./api.js";
import { card, empty, failure, field, fill, form, go, h, heading, redraw, say } from "./dom.js";
import { dropAnswers } from "./search.js";

const ASCII = "[ -~]*"; // A header can carry no more.

export function whoIsCalling() {
  if (caller.auth_mode === "dev") return "No keys";
  return caller.role === "root" ? "root" : caller.role ? `${caller.user_id} · ${caller.account_id}` : "Enter a key";
}

export function key() {
  if (caller.auth_mode === "dev") {
    return [
      heading("Key"),
      empty("This server has no keys.", "It listens on this machine alone, and takes everyone as the user default."),
    ];
  }
  const trusted = caller.auth_mode === "trusted",
    problem = h("div"),
    held = credentials.get();

  async function use(given) {
    dropAnswers();
    say(""); // What was last announced may name the other user's directories.
    credentials.set(given);
    await identify();
  }

  async function enter(given) {
    try {
      await use(given);
      if (!caller.role) {
        await use(held);
        throw new Error(`The server refused that. Check the key${trusted ? ", the account and the user" : ""}.`);
      }
    } catch (error) {
      credentials.set(held);
      return fill(problem, failure(error, false));
    }
    // Whoever followed a link and was asked for a key gets what they came for.
    if (/^(#\/key\b|$)/.test(location.hash)) go(caller.role === "root" ? "cluster" : "search");
    else redraw();
  }

  const advice = trusted
    ? "This server trusts the root key to name a user, and enrols one that is new. Without a name you see the cluster alone."
    : "A user's key opens that user's searches, files and memories. The root key opens the cluster alone.";
  return h(
    "div.narrow",
    heading("Enter a key", advice),
    card(
      "Credentials",
      caller.role && `Now: ${whoIsCalling()}`,
      form(
        enter,
        h(
          "div.stack.padded",
          field(trusted ? "Root key" : "API key", {
            name: "key",
            type: "password",
            "data-focus": true,
            pattern: ASCII,
            required: !trusted,
          }),
          trusted && [
            field("Account", { name: "account", value: held.account, pattern: ASCII }),
            field("User", { name: "user", value: held.user, pattern: ASCII }),
          ],
          problem,
          h(
            "div.actions",
            h("button.primary", "Continue"),
            (held.key || held.user) &&
              h("button", { type: "button", onclick: () => use({}).finally(redraw) }, "Sign out"),
          ),
          h("p.muted", "It is kept in this tab until you close it."),
        ),
      ),
    ),
  );
}
