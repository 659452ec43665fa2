// What a person can do. Each action changes the state, and the page is drawn after it.

import { ask, call, load } from "./server.js";
import { $, blockOf, classes, decisionOf, inSample, refilter, SHOWN, state, takeIn, targets } from "./state.js";

const cardOf = (key) => state.queue.cards.find((card) => card.key === key);

export async function open() {
  await load();
  $("show").value = state.queue.cards.some(SHOWN.sample) ? "sample" : "open";
  refilter();
}

// What others have decided. A picture that is on show or selected stays where it is.
export async function catchUp(news) {
  if (news.started !== state.news.started) {
    const key = state.shown?.key;
    await load();
    return refilter(cardOf(key));
  }
  const before = new Map(targets().map((card) => [card, decisionOf(card)]));
  takeIn(news);
  for (const [card, was] of before) {
    const changed = JSON.stringify(was) !== JSON.stringify(decisionOf(card));
    if (changed && !state.overtaken.has(card)) state.overtaken.set(card, was);
  }
  refilter(state.shown);
}

async function save(path, body) {
  try {
    const news = await ask(path, body);
    takeIn({ ...news, started: state.news.started });
    state.overtaken.clear();
    state.selected.clear();
    $("failure").hidden = true;
    return news;
  } catch (error) {
    if (error.stale) {
      await catchUp(await ask("news"));
      for (const card of state.overtaken.keys()) state.overtaken.set(card, decisionOf(card));
    }
    throw error;
  }
}

async function decide(decisionFor) {
  const cards = new Set(targets()), { view, shown, overtaken } = state;
  if (!cards.size) return;
  const each = (value) => Object.fromEntries([...cards].map((card) => [card.key, value(card)]));
  const seen = (card) => (overtaken.has(card) ? overtaken.get(card) : decisionOf(card));
  await save("decisions", { changes: each(decisionFor), seen: each(seen) });
  const at = view.findIndex((card) => cards.has(card));
  const others = (some) => some.find((card) => !cards.has(card));
  refilter(others(view.slice(at)), shown, others(view.slice(0, at).reverse()));
}

const labelling = (label, card) => ({ decision: label === card.label ? "confirm" : "relabel", label });
export const confirm = () => decide((card) => decisionOf(card) ?? labelling(card.label, card));
export const relabel = (label) => label && decide((card) => labelling(label, card));
export const noneOfThese = () => state.queue.task !== "inspection" && decide(() => ({ decision: "other" }));
export const discard = () => decide(() => ({ decision: "discard" }));
export const undecide = () => targets().some(decisionOf) && decide(() => null);

export async function undo() {
  const { count } = state.news.last;
  if (!count) return;
  const { restored } = await save("undo");
  refilter(cardOf(restored[0]), state.shown);
  const kept = count - restored.length;
  if (kept > 0) throw new Error(`someone else has changed ${kept} of them since, and that stays`);
}

export async function rename(old, name) {
  await save("rename", { old, new: name });
  refilter(state.shown);
}

// What a typed name may mean, the likeliest first, each as a text and an action.
// `unsaved` are the classes that are still on their way to the server.
export function meanings(name, unsaved) {
  const known = [...new Set([...classes(), ...unsaved])], folded = (text) => text.normalize().toLowerCase();
  const use = (label) => [`Label as ${label}`, () => relabel(label)];
  const same = known.find((label) => label === name) ?? known.find((label) => folded(label) === folded(name));
  if (same === name || state.queue.own.includes(same)) return { sure: () => relabel(same) };
  const renamed = async () => {
    await relabel(same);
    await rename(same, name);
  };
  if (same) return { choices: [[`Rename ${same} to ${name}`, renamed], use(same)] };
  const begun = known.filter((label) => folded(label).startsWith(folded(name)));
  return { choices: [...begun.slice(0, 5).map(use), [`Make the new class ${name}`, () => relabel(name), name]] };
}

// ---- Moving and selecting

export function move(steps) {
  const { view, shown } = state;
  state.shown = view[Math.min(Math.max(view.indexOf(shown) + steps, 0), view.length - 1)] ?? null;
}

export function toggle(card) {
  if (card && !state.selected.delete(card)) state.selected.add(card);
}

export function choose(card, event) {
  const { view, selected } = state;
  if (!view.includes(card)) return;
  if (event.shiftKey) {
    const [from, to] = [view.indexOf(state.shown), view.indexOf(card)].sort((a, b) => a - b);
    for (const each of view.slice(from, to + 1)) selected.add(each);
  } else if (selected.size || event.ctrlKey || event.metaKey || event.target.type === "checkbox") {
    toggle(card);
  }
  state.shown = card;
}

export function select(cards) {
  const whole = cards.every((card) => state.selected.has(card));
  for (const card of cards) state.selected[whole ? "delete" : "add"](card);
  state.shown = cards[0] ?? state.shown;
}

export const selectBlock = (block) => block !== null && select(state.view.filter((card) => blockOf(card) === block));

export async function sortByLikeness() {
  if (inSample()) return;
  const chosen = targets().map((card) => card.key);
  state.likeness = new Map((await call("like", chosen)).map((key, place) => [key, place]));
  for (const key of chosen) state.likeness.set(key, -1);
  $("sort").value = "like";
  refilter();
}
