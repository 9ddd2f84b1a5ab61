// Talking to the server. Every address carries the token.

const TIMEOUT_MS = 30_000; // a dead tunnel may never answer
const OLD_ADDRESS = 403;
const SERVER_ERROR = 500;

const token = new URLSearchParams(location.search).get("token");

/** The server said no, and would again. The message is for the user. */
export class Refusal extends Error {}

/** A request failed that may work later. `cause` is "cut", "old address" or "server". */
export class Outage extends Error {}

export function address(path, query = {}) {
  const pairs = Object.entries({ ...query, token }).flatMap(([key, value]) =>
    [value ?? []].flat().map((v) => [key, v]),
  );
  return `api/${path}?${new URLSearchParams(pairs)}`;
}

function cut() {
  throw new Outage("No connection to the viewer.", { cause: "cut" });
}

async function ask(url, options) {
  const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS), ...options }).catch(cut);
  if (response.ok) return response;
  if (response.status > SERVER_ERROR) cut(); // from a gateway
  const { detail } = await response.json().catch(() => ({ detail: "The viewer met an error. See its terminal." }));
  if (response.status === OLD_ADDRESS) throw new Outage(detail, { cause: "old address" });
  if (response.status === SERVER_ERROR) throw new Outage(detail, { cause: "server" });
  throw new Refusal(detail);
}

export const get = async (path, query) => (await ask(address(path, query))).json().catch(cut);
export const bytes = async (path, query) => (await ask(address(path, query))).arrayBuffer().catch(cut);

/** `options` are fetch's: with `signal: null`, it waits for as long as the server takes. */
export async function post(path, body, options) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  return (await ask(address(path), { ...request, ...options })).json().catch(cut);
}
