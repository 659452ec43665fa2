// The page, from the state. Users' text only ever goes into textContent and attributes.

import { choose, relabel, rename, selectBlock } from "./actions.js";
import { $, blockOf, classes, decisionOf, inSample, refilter, SHOWN, state, targets } from "./state.js";

export const PAGE = 200;
const NUMBER_KEYS = 9, tiles = new Map();

// Actions run one after the other, so each meets the page as the one before left it.
// A failure drops those that wait behind it.
const waiting = [];
export async function act(action) {
  if (waiting.push(action) > 1) return;
  document.body.ariaBusy = "true";
  for (; waiting.length; waiting.shift()) {
    try {
      await waiting[0]();
    } catch (error) {
      waiting.length = 1;
      Object.assign($("failure"), { hidden: false, textContent: `Not done: ${error.message}` });
    }
    if (state.queue) draw();
  }
  document.body.ariaBusy = "false";
}

// The second half of a double click or tap would meet the next picture, unseen.
const DOUBLE_TAP_MS = 400;
let lastTap = -Infinity;
export const once = (action) => (event) => {
  const twice = event.detail > 1 || event.timeStamp - lastTap < DOUBLE_TAP_MS;
  if (event.pointerType === "touch") lastTap = event.timeStamp;
  if (!twice) act(action);
};

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const button = (text, action, ...more) => element("button", { type: "button", onclick: once(action) }, text, ...more);
const address = (card, kind) => `pictures/${kind}/${encodeURIComponent(card.key)}?${state.queue.started}`;
const guessed = ({ label, probability }) => `${label} ${Math.round(100 * probability)}%`;
const inWords = ({ decision, label }) => label || { other: "none of these", discard: "discarded" }[decision];

// Elements are made anew only when what they show has changed, so that they keep the focus.
function fill(id, content, children) {
  if ($(id).dataset.content === JSON.stringify(content)) return;
  $(id).dataset.content = JSON.stringify(content);
  $(id).replaceChildren(...children());
}

function tileOf(card) {
  if (!tiles.has(card)) {
    const box = element("input", { type: "checkbox", tabIndex: -1, ariaLabel: `Select ${card.name}` });
    const picture = element("img", { loading: "lazy", src: address(card, "small"), alt: "Cannot be shown" });
    const tile = element("figure", { className: "card", title: card.name }, picture, box, element("figcaption"));
    tile.onclick = (event) => act(() => choose(card, event));
    tiles.set(card, tile);
  }
  const tile = tiles.get(card), decision = decisionOf(card), selected = state.selected.has(card);
  const discarded = decision?.decision === "discard";
  const marks = { flagged: card.flagged, decided: decision, discarded, selected, shown: card === state.shown };
  for (const [name, on] of Object.entries(marks)) tile.classList.toggle(name, Boolean(on));
  tile.children[1].checked = selected;
  tile.lastChild.textContent = decision ? inWords(decision) : card.guesses[0] ? guessed(card.guesses[0]) : card.label;
  return tile;
}

function headingOf(block) {
  if (block === null) return element("p", {}, "In no block");
  const size = state.view.filter((card) => blockOf(card) === block).length;
  return element("p", { className: "block" }, `${size} alike`, button("Select", () => selectBlock(block)));
}

function nothingLeft() {
  const next = ["sample", "open"].find((name) => name !== $("show").value && state.queue.cards.some(SHOWN[name]));
  const goOn = () => {
    $("show").value = next;
    refilter();
  };
  const more = next ? [button(next === "open" ? "Go to the doubtful ones" : "Go to the sample", goOn)] : [];
  return element("p", {}, "No picture is left to show.", ...more);
}

function drawGrid() {
  const { view, shown } = state, start = Math.floor(Math.max(view.indexOf(shown), 0) / PAGE) * PAGE;
  const cards = view.slice(start, start + PAGE), children = [];
  cards.forEach((card, at) => {
    if (blockOf(card) !== (at ? blockOf(cards[at - 1]) : null)) children.push(headingOf(blockOf(card)));
    children.push(tileOf(card));
  });
  $("grid").replaceChildren(...(cards.length ? children : [nothingLeft()]));
  for (const [card, tile] of tiles) if (!tile.isConnected) tiles.delete(card);
  $("pages").hidden = view.length <= PAGE;
  $("page").textContent = `${start + 1} to ${start + cards.length} of ${view.length}`;
}

// Only the grid scrolls, and only when another picture goes on show.
function scrollTo(tile) {
  const main = $("grid").parentElement, [own, frame] = [tile, main].map((each) => each.getBoundingClientRect());
  main.scrollTop += Math.min(0, own.top - frame.top - 40) || Math.max(0, own.bottom - frame.bottom);
}

function picturesOf(card) {
  const sayWhy = async () => {
    const answer = await fetch(address(card, "large")).then((each) => each.json(), () => null).catch(() => null);
    if (answer) state.gone.add(card);
    if (state.shown !== card) return;
    $("views").replaceChildren(element("p", {}, answer?.detail ?? "The picture did not arrive."));
    act(() => {});
  };
  const picture = (kind) => element("img", { src: address(card, kind), alt: `${kind} view of ${card.name}`, onerror: sayWhy });
  $("views").classList.remove("zoomed");
  scrollTo(tiles.get(card));
  return (state.queue.maps ? ["large", "map"] : ["large"]).map(picture);
}

function drawShown() {
  const card = state.shown, decision = card && decisionOf(card), which = [card?.key, state.queue.started];
  const neighbour = ({ number, name, label }) => element("figure", { title: name },
    element("img", { src: `training/${number}?${state.queue.started}`, alt: name }), element("figcaption", {}, label || name));
  fill("views", which, () => (card ? picturesOf(card) : []));
  fill("nearest", which, () => card?.nearest.map(neighbour) ?? []);
  fill("guesses", which, () => card?.guesses.map((guess) => button(guessed(guess), () => relabel(guess.label))) ?? []);
  $("neighbours").hidden = !card?.nearest.length;
  $("map").hidden = !(card && state.queue.maps);
  $("name").textContent = card?.name ?? "";
  $("verdict").textContent = card?.verdict ?? "";
  const who = state.overtaken.has(card) ? "Someone else decided" : "Decided";
  $("decision").textContent = decision ? `${who}: ${inWords(decision)}.` : "";
}

function drawButtons() {
  const { shown, selected, news } = state, chosen = targets(), slots = news.classes;
  const kept = shown && decisionOf(shown), single = kept ? `Keep: ${inWords(kept)}` : `Confirm ${shown?.label ?? ""}`;
  $("confirm").firstChild.textContent = selected.size ? "Confirm each" : single;
  $("selection").hidden = !selected.size;
  $("selected").textContent = `For the ${selected.size} selected:`;
  const numbered = (label, at) => label && button(label, () => relabel(label), " ", element("kbd", {}, `${at + 1}`));
  fill("classes", slots, () => slots.slice(0, NUMBER_KEYS).map(numbered).filter(Boolean));
  fill("names", slots, () => classes().map((label) => new Option(label)));
  const blind = !chosen.length || chosen.some((card) => state.gone.has(card));
  for (const each of document.querySelectorAll("#confirm, #other, #classes button, #guesses button")) each.disabled = blind;
  $("discard").disabled = !chosen.length;
  $("other").hidden = state.queue.task === "inspection";
  $("undecide").hidden = !chosen.some(decisionOf);
  $("undo").disabled = !news.last.text;
  $("last").textContent = news.last.text ? `Last: ${news.last.text}` : "";
}

function drawHeader() {
  const { queue, news } = state, filter = $("class").value, names = classes();
  $("progress").textContent = `${queue.cards.filter(decisionOf).length} of ${queue.cards.length} decided, and saved in ${queue.output}`;
  Object.assign($("known"), { hidden: !news.known, textContent: news.known });
  $("show").querySelector("[value=sample]").hidden = !queue.sample.length;
  $("sort").disabled = inSample();
  fill("class", names, () => [new Option("Every class", ""), ...names.map((name) => new Option(name, name, false, name === filter))]);
  if ($("class").value !== filter) refilter(state.shown); // its class has gone
  $("unreadable").hidden = !queue.unreadable.length;
  $("unreadable").firstChild.textContent = `Files that could not be read: ${queue.unreadable.length}`;
  $("unreadable").lastChild.innerText = queue.unreadable.join("\n");
  const respelt = ([old, name]) => element("p", {}, `The table was saved with "${name}" for "${old}", as spreadsheets do. `,
    button(`Keep ${old}`, () => rename(old, old)), " ", button(`Rename to ${name}`, () => rename(old, name)));
  const late = news.conflicts ? [element("p", {}, news.conflicts)] : [];
  fill("notices", [news.respelt, news.conflicts], () => [...news.respelt.map(respelt), ...late]);
}

function draw() {
  drawHeader();
  drawGrid();
  drawShown();
  drawButtons();
}
