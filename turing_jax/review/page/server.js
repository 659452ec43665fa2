// Calls to `turing review`.

import { state, takeIn } from "./state.js";

const TIMEOUT_MS = 30000, JUDGING_MS = 1800000;

// Each tab is one author, also after a reload, so that it undoes only its own decisions.
const author = (sessionStorage.author ??= crypto.getRandomValues(new Uint32Array(3)).join("-"));

export async function call(path, body, timeout = TIMEOUT_MS) {
  const headers = { "content-type": "application/json" };
  const options = { method: "POST", headers, body: JSON.stringify(body), signal: AbortSignal.timeout(timeout) };
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("turing review does not answer; is it still running?");
  });
  const answer = await response.json().catch(() => ({ detail: response.statusText }));
  if (!response.ok) throw Object.assign(new Error(answer.detail), { stale: response.status === 409 });
  return answer;
}

export const ask = (path, body = {}) => call(path, { author, version: state.news.version, ...body });

export async function load() {
  const queue = await call("queue", { author }, JUDGING_MS);
  const places = new Map(queue.sample.map((key, place) => [key, place]));
  for (const card of queue.cards) card.place = places.get(card.key);
  const fresh = { decisions: new Map(), selected: new Set(), overtaken: new Map(), gone: new Set() };
  Object.assign(state, fresh, { queue, news: { version: 0 } });
  takeIn(queue);
}
