// The public API, called with the key of this tab.

export const credentials = {
  get: () => JSON.parse(sessionStorage.getItem("credentials") ?? "{}"),
  set: (given) => sessionStorage.setItem("credentials", JSON.stringify(given)),
};

// What /health says of the caller: auth_mode, and with a valid key account_id, user_id and role.
export let caller = {};

export async function identify() {
  caller = await (await send("/health")).json();
}

// A page's calls and polling end when it is left.
let visit = new AbortController();
export const stay = () => visit.signal;
export function leave() {
  visit.abort();
  visit = new AbortController();
}

export async function send(path, { asRoot, ...options } = {}) {
  const { key, account, user } = credentials.get();
  const named = user && !asRoot && { "X-OpenViking-Account": account, "X-OpenViking-User": user };
  const headers = { ...(key && { "X-API-Key": key }), ...named, "Content-Type": "application/json" };
  const response = await fetch(path, { headers, cache: "no-store", ...options }).catch(() => {
    throw new Error("The server does not answer. Check that it is running.");
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const route = (path, fields = {}) => `/api/v1/${path}?${new URLSearchParams(fields)}`;
const call = async (path, options) => (await (await send(path, { signal: stay(), ...options })).json()).result;

export const get = (path, fields, options) => call(route(path, fields), options);
// A screen may be shared, so a skill keeps its placeholders.
export const read = (fields) => get("content/read", { ...fields, fill_secrets: false });
export const ask = (path, body) => call(route(path), { method: "POST", body: JSON.stringify(body) });

// A change goes through even if the page is left.
export const write = (body) => send(route("content/write"), { method: "POST", body: JSON.stringify(body) });
export const remove = (uri) => send(route("fs", { uri }), { method: "DELETE" });

export const unlessMissing = (promise) =>
  promise.catch((error) => {
    if (error.status !== 404) throw error;
    return null;
  });
