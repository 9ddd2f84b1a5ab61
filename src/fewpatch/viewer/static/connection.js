// Whether the server can be reached, and how what failed is fetched again.

import { Outage } from "./api.js";
import { make } from "./dom.js";
import { emit, next } from "./events.js";
import { toast } from "./toast.js";

const FIRST_PAUSE_MS = 200;
const LONGEST_PAUSE_MS = 5000;

/** `outage` is why the last poll failed, or null. */
export const link = { outage: null };

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export function setOutage(outage) {
  link.outage = outage;
  emit("link");
}

/** Wait until something that has failed `failures` times in a row is worth another try. */
export async function beforeRetry(failures) {
  await sleep(Math.min(FIRST_PAUSE_MS * 2 ** (failures - 1), LONGEST_PAUSE_MS));
  while (link.outage) await next("link");
}

/**
 * Wrap `work`, which fetches something and shows it. Calls made while it runs become one more run, and so does an
 * outage. Each run starts afresh, and so asks for what is wanted by then.
 */
export function refresher(work) {
  let running = false;
  let wanted = false;
  let failures = 0;

  async function attempt() {
    try {
      await work();
      failures = 0;
    } catch (error) {
      if (!(error instanceof Outage)) return reportError(error);
      failures += 1;
      if (error.cause === "server" && failures === 1) toast(error.message);
      beforeRetry(failures).then(() => failures && refresh());
    }
  }

  async function refresh() {
    wanted = true;
    if (running) return;
    running = true;
    while (wanted) {
      wanted = false;
      await attempt();
    }
    running = false;
  }

  return refresh;
}

/** An image that tries again for as long as it is on the page. */
export function picture(src, properties) {
  const image = make("img", { alt: "", ...properties, src });
  let failures = 0;
  image.addEventListener("load", () => image.classList.remove("failed"));
  image.addEventListener("error", async () => {
    image.classList.add("failed");
    failures += 1;
    await beforeRetry(failures);
    if (image.isConnected) image.src = src;
  });
  return image;
}

export const isLoaded = (image) => image.complete && image.naturalWidth > 0;
