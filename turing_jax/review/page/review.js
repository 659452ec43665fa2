// The review page. Users' text only ever goes into textContent and attributes.

const PAGE = 200, CLASS_BUTTONS = 9, MOST_UNDOS = 200, TIMEOUT_MS = 30000;
const $ = (id) => document.getElementById(id);

let queue;                     // as /api/queue gives it: cards in order of doubt, decisions, classes
let view = [];                // the cards that pass the filters, in the chosen order
let shown = null;             // the card on show
let likeness = new Map();     // each key's place, for the order "like"
const selected = new Set();
const undos = [];             // each has what its pictures' decisions were before
const tiles = new Map();

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function call(path, body) {
  const options = { signal: AbortSignal.timeout(TIMEOUT_MS), cache: "no-store" };
  if (body) {
    Object.assign(options, { method: "POST", body: JSON.stringify(body) });
    options.headers = { "content-type": "application/json" };
  }
  const response = await fetch(path, options).catch(() => {
    throw new Error("turing review does not answer; is it still running?");
  });
  const answer = await response.json().catch(() => ({ detail: response.statusText }));
  if (!response.ok) throw new Error(answer.detail);
  return answer;
}

// Actions run one after the other, so each meets the page as the one before left it.
// A failure drops those that wait behind it.
const waiting = [];
async function act(action) {
  if (waiting.push(action) > 1) return;
  document.body.ariaBusy = "true";
  try {
    for (; waiting.length; waiting.shift()) {
      await waiting[0]();
      draw();
    }
  } catch (error) {
    waiting.length = 0;
    Object.assign($("failure"), { hidden: false, textContent: `Not done: ${error.message}` });
  }
  document.body.ariaBusy = "false";
}

// ---- Which cards, in which order

const decisionOf = (card) => queue.decisions[card.key] ?? null;
const labelOf = (card) => decisionOf(card)?.label || card.label;
const blockOf = (card) => ($("sort").value === "blocks" ? card.block ?? null : null);

function passes(card) {
  const open = !decisionOf(card);
  const wanted = { open, flagged: open && card.flagged, decided: !open, all: true }[$("show").value];
  const named = card.name.toLowerCase().includes($("search").value.toLowerCase());
  return wanted && named && [labelOf(card), ""].includes($("class").value);
}

function ordered() {
  const cards = [...queue.cards];
  if ($("sort").value === "name") return cards.sort((a, b) => (a.name < b.name ? -1 : 1));
  if ($("sort").value === "like") return cards.sort((a, b) => likeness.get(a.key) - likeness.get(b.key));
  // A block stands where its least certain picture would.
  const runs = new Map();
  for (const card of cards) {
    const run = blockOf(card) ?? card.key;
    if (!runs.has(run)) runs.set(run, []);
    runs.get(run).push(card);
  }
  return [...runs.values()].flat();
}

function refilter(...wanted) {
  view = ordered().filter(passes);
  const visible = new Set(view);
  for (const card of selected) if (!visible.has(card)) selected.delete(card);
  shown = wanted.find((card) => visible.has(card)) ?? view[0] ?? null;
}

// ---- Actions

const targets = () => (selected.size ? [...selected] : shown ? [shown] : []);

async function save(changes) {
  const saved = await call("api/decisions", changes);
  Object.assign(queue.decisions, saved.decisions);
  queue.classes = saved.classes;
  $("failure").hidden = true;
  selected.clear();
}

async function decide(decisionFor) {
  const cards = new Set(targets());
  if (!cards.size) return;
  const each = (value) => Object.fromEntries([...cards].map((card) => [card.key, value(card)]));
  const before = each(decisionOf);
  await save(each(decisionFor));
  if (undos.push(before) > MOST_UNDOS) undos.shift();
  const at = view.findIndex((card) => cards.has(card));
  const others = (some) => some.find((card) => !cards.has(card));
  refilter(others(view.slice(at)), shown, others(view.slice(0, at).reverse()));
}

const labelling = (label, card) => ({ decision: label === card.label ? "confirm" : "relabel", label });
const confirm = () => decide((card) => labelling(card.label, card));
const relabel = (label) => decide((card) => labelling(label, card));
const discard = () => decide(() => ({ decision: "discard" }));

async function undo() {
  const before = undos.at(-1);
  if (!before) return;
  await save(before);
  undos.pop();
  refilter(queue.cards.find((card) => card.key === Object.keys(before)[0]), shown);
}

function move(steps) {
  shown = view[Math.min(Math.max(view.indexOf(shown) + steps, 0), view.length - 1)] ?? null;
}

// Up and down go by where the tiles lie, since a block's last row may be short.
function moveRow(direction) {
  const own = tiles.get(shown?.key), placed = [...$("grid").querySelectorAll(".card")];
  const beyond = placed.filter((tile) => (tile.offsetTop - own.offsetTop) * direction > 0);
  const apart = (tile) => 10 * Math.abs(tile.offsetTop - own.offsetTop) + Math.abs(tile.offsetLeft - own.offsetLeft);
  const nearest = beyond.sort((a, b) => apart(a) - apart(b))[0];
  move(nearest ? placed.indexOf(nearest) - placed.indexOf(own) : direction);
}

function toggle(card) {
  if (card && !selected.delete(card)) selected.add(card);
}

function choose(card, event) {
  if (!view.includes(card)) return;
  if (event.shiftKey) {
    const [from, to] = [view.indexOf(shown), view.indexOf(card)].sort((a, b) => a - b);
    for (const each of view.slice(from, to + 1)) selected.add(each);
  } else if (selected.size || event.ctrlKey || event.metaKey || event.target.type === "checkbox") {
    toggle(card);
  }
  shown = card;
}

function selectBlock(block) {
  const members = block === null ? [] : view.filter((card) => blockOf(card) === block);
  const whole = members.every((card) => selected.has(card));
  for (const card of members) selected[whole ? "delete" : "add"](card);
  shown = members[0] ?? shown;
}

async function sortByLikeness() {
  const chosen = targets().map((card) => card.key);
  const keys = await call("api/like", chosen);
  likeness = new Map(keys.map((key, place) => [key, place]));
  for (const key of chosen) likeness.set(key, -1);
  $("sort").value = "like";
  refilter();
}

// ---- Drawing

const address = (card, kind) => `pictures/${kind}/${encodeURIComponent(card.key)}?${queue.model}`;
const percent = (share) => `${Math.round(100 * share)}%`;

function tileOf(card) {
  if (!tiles.has(card.key)) {
    const box = element("input", { type: "checkbox", tabIndex: -1, ariaLabel: `Select ${card.name}` });
    const picture = element("img", { loading: "lazy", src: address(card, "small"), alt: card.name });
    const tile = element("figure", { className: "card", title: card.name }, picture, box, element("figcaption"));
    tile.onclick = (event) => act(() => choose(card, event));
    tiles.set(card.key, tile);
  }
  const tile = tiles.get(card.key), decision = decisionOf(card);
  const discarded = decision?.decision === "discard";
  const states = { flagged: card.flagged, decided: decision, discarded, selected: selected.has(card), shown: card === shown };
  for (const [name, on] of Object.entries(states)) tile.classList.toggle(name, Boolean(on));
  tile.children[1].checked = selected.has(card);
  const sureness = card.guesses[0]?.probability;
  const guess = sureness === undefined ? card.label : `${card.label} ${percent(sureness)}`;
  tile.lastChild.textContent = discarded ? "discarded" : decision?.label ?? guess;
  return tile;
}

function headingOf(block) {
  if (block === null) return element("p", {}, "In no block");
  const size = view.filter((card) => blockOf(card) === block).length;
  const button = element("button", { onclick: () => act(() => selectBlock(block)) }, "Select");
  return element("p", { className: "block" }, `${size} alike`, button);
}

function drawGrid() {
  const start = Math.floor(Math.max(view.indexOf(shown), 0) / PAGE) * PAGE;
  const cards = view.slice(start, start + PAGE), children = [];
  cards.forEach((card, at) => {
    if (blockOf(card) !== (at ? blockOf(cards[at - 1]) : null)) children.push(headingOf(blockOf(card)));
    children.push(tileOf(card));
  });
  $("grid").replaceChildren(...(cards.length ? children : [element("p", {}, "No picture is left to show.")]));
  for (const [key, tile] of tiles) if (!tile.isConnected) tiles.delete(key);
  tiles.get(shown?.key)?.scrollIntoView({ block: "nearest" });
  $("pages").hidden = view.length <= PAGE;
  $("page").textContent = `${start + 1} to ${start + cards.length} of ${view.length}`;
}

function drawPictures() {
  // New elements, since an old one would show the last picture until the next has come.
  const kinds = queue.maps ? ["large", "map"] : ["large"];
  const link = (kind) => element("a", { href: address(shown, kind), target: "_blank" },
    element("img", { src: address(shown, kind), alt: `${kind} view of ${shown.name}` }));
  const neighbour = ({ number, name }) => element("figure", { title: name },
    element("img", { src: `training/${number}?${queue.model}`, alt: name }), element("figcaption", {}, name));
  $("views").replaceChildren(...kinds.map(link));
  $("nearest").replaceChildren(...shown.nearest.map(neighbour));
  $("views").dataset.key = shown.key;
}

function drawShown() {
  $("shown").hidden = !shown;
  $("neighbours").hidden = !shown?.nearest.length;
  if (!shown) return;
  if ($("views").dataset.key !== shown.key) drawPictures();
  $("name").textContent = shown.name;
  const verdict = shown.flagged ? `Flagged, by ${shown.reason}` : "Not flagged";
  $("verdict").textContent = shown.remark
    ? `Labelled ${shown.label}, and ${shown.remark}`
    : `${verdict}; p = ${shown.p_value.toPrecision(2)}`;
  $("guesses").textContent = shown.guesses.map((guess) => `${guess.label} ${percent(guess.probability)}`).join(", ");
}

function drawClasses() {
  const names = JSON.stringify(queue.classes), filter = $("class").value;
  if ($("classes").dataset.names === names) return;
  $("classes").dataset.names = names;
  const button = (label, at) => element("button", { onclick: () => act(() => relabel(label)) },
    label, " ", element("kbd", {}, `${at + 1}`));
  const options = () => queue.classes.map((label) => new Option(label, label, false, label === filter));
  $("classes").replaceChildren(...queue.classes.slice(0, CLASS_BUTTONS).map(button));
  $("names").replaceChildren(...options());
  $("class").replaceChildren(new Option("Every class", ""), ...options());
}

function draw() {
  const decided = queue.cards.filter(decisionOf).length;
  const unread = queue.unreadable ? `; ${queue.unreadable} files could not be read` : "";
  $("progress").textContent = `${decided} of ${queue.cards.length} decided, and saved in ${queue.output}${unread}`;
  $("selection").hidden = !selected.size;
  $("selected").textContent = `For the ${selected.size} selected:`;
  $("confirm").firstChild.textContent = selected.size ? "Confirm each" : `Confirm ${shown?.label ?? ""}`;
  $("confirm").disabled = $("discard").disabled = !shown;
  $("undo").disabled = !undos.length;
  drawClasses();
  drawGrid();
  drawShown();
}

// ---- Keys and buttons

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
  Enter: confirm,
  c: confirm,
  x: discard,
  Delete: discard,
  u: undo,
  " ": () => toggle(shown),
  b: () => shown && selectBlock(blockOf(shown)),
  s: sortByLikeness,
  Escape: () => selected.clear(),
};

function actionFor(key) {
  if (!/^[1-9]$/.test(key)) return KEYS[key];
  return () => queue.classes[key - 1] !== undefined && relabel(queue.classes[key - 1]);
}

document.onkeydown = (event) => {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (event.target.matches("input:not([type=checkbox]), select")) {
    if (key === "Escape") event.target.blur();
    return;
  }
  if (event.target.matches("button, a") && [" ", "Enter"].includes(key)) return;
  const modified = event.ctrlKey || event.metaKey || event.altKey;
  const action = modified ? key === "z" && undo : actionFor(key);
  if (action || (key === "n" && !modified)) event.preventDefault();
  if (key === "n" && !modified) $("label").focus();
  // A key that is held down moves, but decides only once.
  if (action && (!event.repeat || key in MOVES)) act(action);
};

// After a click, Enter confirms again, and does not press that button a second time.
document.onclick = (event) => event.detail && event.target.closest("button, a")?.blur();

const BUTTONS = { confirm, discard, undo, clear: KEYS.Escape, earlier: MOVES.PageUp, later: MOVES.PageDown };
for (const [id, action] of Object.entries(BUTTONS)) $(id).onclick = () => act(action);
for (const id of ["show", "class", "sort"]) {
  $(id).onchange = () => {
    $(id).blur();
    act(id === "sort" && $(id).value === "like" ? sortByLikeness : () => refilter());
  };
}
$("search").oninput = () => act(() => refilter());
$("naming").onsubmit = (event) => {
  event.preventDefault();
  const label = $("label").value;
  $("label").blur();
  act(async () => {
    await relabel(label);
    if ($("label").value === label) $("label").value = "";
  });
};

act(async () => {
  queue = await call("api/queue");
  refilter();
});
