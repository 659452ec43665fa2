// The review page's keys, buttons and fields, and its start.

import * as actions from "./actions.js";
import { act, button, once, PAGE } from "./draw.js";
import { ask } from "./server.js";
import { $, blockOf, refilter, state } from "./state.js";

const NEWS_MS = 2000;
const { confirm, discard, move, noneOfThese, undecide, undo } = actions;

// Up and down go by where the tiles lie, since a block's last row may be short.
function moveRow(direction) {
  const own = $("grid").querySelector(".shown"), placed = [...$("grid").querySelectorAll(".card")];
  const beyond = placed.filter((tile) => (tile.offsetTop - own.offsetTop) * direction > 0);
  const apart = (tile) => 10 * Math.abs(tile.offsetTop - own.offsetTop) + Math.abs(tile.offsetLeft - own.offsetLeft);
  const nearest = beyond.sort((a, b) => apart(a) - apart(b))[0];
  move(nearest ? placed.indexOf(nearest) - placed.indexOf(own) : direction);
}

const MOVES = {
  ArrowLeft: () => move(-1),
  ArrowRight: () => move(1),
  ArrowUp: () => moveRow(-1),
  ArrowDown: () => moveRow(1),
  PageUp: () => move(-PAGE),
  PageDown: () => move(PAGE),
};
const KEYS = {
  ...MOVES,
  ...Object.fromEntries([..."123456789"].map((key) => [key, () => actions.relabel(state.news.classes[key - 1])])),
  0: noneOfThese,
  Enter: confirm,
  c: confirm,
  x: discard,
  Delete: discard,
  Backspace: undecide,
  u: undo,
  " ": () => actions.toggle(state.shown),
  a: () => actions.select(state.view),
  b: () => state.shown && actions.selectBlock(blockOf(state.shown)),
  s: actions.sortByLikeness,
  m: () => $("views").classList.toggle("plain"),
  Escape: () => state.selected.clear(),
};

document.onkeydown = (event) => {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (event.target.matches("input:not([type=checkbox]), select, #question button")) {
    if (key === "Escape") event.target.blur();
    return;
  }
  if (event.target.matches("button, summary") && [" ", "Enter"].includes(key)) return;
  const modified = event.ctrlKey || event.metaKey || event.altKey;
  const action = modified ? key === "z" && undo : KEYS[key];
  if (action || (key === "n" && !modified)) event.preventDefault();
  if (key === "n" && !modified) Object.assign($("label"), { value: "" }).focus();
  // A key that is held down moves, but decides only once.
  if (action && (!event.repeat || key in MOVES)) act(action);
};

// After a click, Enter confirms again, and does not press that button a second time.
document.onclick = (event) => event.detail && event.target.closest("button, summary")?.blur();

const DECIDING = { confirm, other: noneOfThese, discard, undecide, undo };
const OTHERS = { clear: KEYS.Escape, everyone: KEYS.a, map: KEYS.m, earlier: MOVES.PageUp, later: MOVES.PageDown };
for (const [id, action] of Object.entries(DECIDING)) $(id).onclick = once(action);
for (const [id, action] of Object.entries(OTHERS)) $(id).onclick = () => act(action);

// A list that is worked by keys keeps the focus, or its next keys would label pictures.
let byPointer = false;
$("filters").addEventListener("pointerdown", () => (byPointer = true));
$("filters").addEventListener("keydown", () => (byPointer = false));
$("filters").oninput = ({ target }) => {
  if (byPointer && target.matches("select")) target.blur();
  state.overtaken.clear();
  act(target.value === "like" && target.id === "sort" ? actions.sortByLikeness : () => refilter());
};

// A name that is no class's is asked about. The question goes once the focus leaves it.
let unsaved = [];
$("naming").onsubmit = (event) => {
  event.preventDefault();
  if (document.body.ariaBusy === "false") unsaved = [];
  const name = $("label").value.trim(), { sure, choices } = actions.meanings(name, unsaved);
  $("label").value = "";
  $("label").blur();
  if (sure || !name) return sure && act(sure);
  const choice = ([text, action, ...made]) => {
    const each = button(text, action);
    each.addEventListener("click", () => unsaved.push(...made));
    return each;
  };
  $("question").replaceChildren(...[...choices, ["Cancel", () => {}]].map(choice));
  $("question").hidden = false;
  $("question").firstChild.className = "first";
  $("question").firstChild.focus();
};
$("question").onmousedown = (event) => event.preventDefault(); // Safari's buttons take no focus
$("question").onclick = () => ($("question").hidden = true) && document.activeElement.blur();
$("question").addEventListener("focusout", (event) => ($("question").hidden = !$("question").contains(event.relatedTarget)));

$("views").onclick = () => $("views").classList.toggle("zoomed");
$("views").onpointermove = $("views").onpointerdown = ({ clientX, clientY }) => {
  const { left, top } = $("views").getBoundingClientRect();
  $("views").style.setProperty("--at", `${clientX - left}px ${clientY - top}px`);
};

async function listen() {
  const news = await ask("news").catch(() => null);
  const told = (each) => JSON.stringify([each.started, each.version, each.respelt, each.conflicts, each.known]);
  if (news && state.queue && told(news) !== told(state.news)) act(() => actions.catchUp(news));
  setTimeout(listen, NEWS_MS);
}

act(actions.open).then(() => setTimeout(listen, NEWS_MS));
