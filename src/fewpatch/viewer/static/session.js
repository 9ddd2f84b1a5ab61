// What the server has said: `setup` stays the same while it runs, and `now` is kept up to date.

import { get, Outage } from "./api.js";
import { setOutage, sleep } from "./connection.js";
import { $ } from "./dom.js";
import { emit } from "./events.js";

const POLL_MS = 1000;
const EAGER_POLL_MS = 300; // while the connection is cut

async function getAtStart(path) {
  for (;;) {
    try {
      return await get(path);
    } catch (error) {
      $("#alarm span").textContent = error.message;
      $("#alarm").hidden = false;
      await sleep(POLL_MS);
    }
  }
}

export const setup = await getAtStart("setup");
export const now = await getAtStart("state");

/** The classes that are not deleted, each with its number as `target`. */
export const classes = () => now.classes.map((each, target) => ({ ...each, target })).filter((each) => !each.deleted);

export function accept(state) {
  if (state.version < now.version) return;
  const looks = (of) => JSON.stringify(of.classes.map(({ name, colour, deleted }) => [name, colour, deleted]));
  const news = {
    state: true,
    classes: looks(state) !== looks(now),
    labels: state.version !== now.version,
    map: state.map.version !== now.map.version,
    learnt: state.embedded !== now.embedded,
  };
  Object.assign(now, state);
  for (const name in news) if (news[name]) emit(name);
}

/** Keep up with the embedding, the fit and other tabs, and find out when the connection goes and comes. */
export async function poll() {
  let outage = null;
  try {
    accept(await get("state"));
  } catch (error) {
    outage = error instanceof Outage ? error : new Outage(error.message);
  }
  setOutage(outage);
  setTimeout(poll, outage?.cause === "cut" ? EAGER_POLL_MS : POLL_MS);
}
