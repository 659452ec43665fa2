// What the page knows, and which cards it lists in which order.

export const $ = (id) => document.getElementById(id);

export const state = {
  queue: null,          // from api/queue: the cards in order of doubt, and the sample's order
  news: { version: 0 }, // the server's latest answer
  decisions: new Map(), // by key, the oldest first
  view: [],             // the cards that pass the filters, in the chosen order
  shown: null,
  selected: new Set(),
  likeness: new Map(),  // each key's place, for the order "like"
  // For cards that someone else decided while they were on show or selected: what was shown before.
  overtaken: new Map(),
  gone: new Set(),      // the cards whose picture could not be shown
};

export const decisionOf = (card) => state.decisions.get(card.key) ?? null;
export const labelOf = (card) => decisionOf(card)?.label || card.label;
export const classes = () => state.news.classes.filter(Boolean);
export const targets = () => (state.selected.size ? [...state.selected] : state.shown ? [state.shown] : []);
export const inSample = () => $("show").value === "sample";
export const blockOf = (card) => ($("sort").value === "blocks" && !inSample() ? card.block ?? null : null);

export function takeIn(news) {
  if (news.version < state.news.version) return;
  for (const [key, decision] of Object.entries(news.decisions)) {
    state.decisions.delete(key);
    if (decision) state.decisions.set(key, decision);
  }
  state.news = news;
}

export const SHOWN = {
  sample: (card) => !decisionOf(card) && card.place !== undefined,
  open: (card) => !decisionOf(card) && card.place === undefined,
  flagged: (card) => !decisionOf(card) && card.flagged,
  decided: decisionOf,
  other: (card) => decisionOf(card)?.decision === "other",
  discard: (card) => decisionOf(card)?.decision === "discard",
  all: () => true,
};

function ordered(cards) {
  const by = (place) => cards.sort((a, b) => place(a) - place(b));
  if (inSample()) return by((card) => card.place);
  if ($("sort").value === "name") return cards.sort((a, b) => (a.name < b.name ? -1 : 1));
  if ($("sort").value === "like") return by((card) => state.likeness.get(card.key) ?? Infinity);
  if ($("sort").value === "latest") {
    const places = new Map([...state.decisions.keys()].map((key, place) => [key, -1 - place]));
    return by((card) => places.get(card.key) ?? 0);
  }
  // A block stands where the least certain of its listed pictures would.
  return [...Map.groupBy(cards, (card) => blockOf(card) ?? card.key).values()].flat();
}

// The first of `wanted` that is listed goes on show.
export function refilter(...wanted) {
  const [show, search, label] = [SHOWN[$("show").value], $("search").value.toLowerCase(), $("class").value];
  const passes = (card) => show(card) && card.name.toLowerCase().includes(search) && [labelOf(card), ""].includes(label);
  state.view = ordered(state.queue.cards.filter((card) => passes(card) || state.overtaken.has(card)));
  const listed = new Set(state.view);
  for (const card of state.selected) if (!listed.has(card)) state.selected.delete(card);
  state.shown = wanted.find((card) => listed.has(card)) ?? state.view[0] ?? null;
}
