// Steps through the tape. Text from the tape only ever goes into text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const { entries, steps } = JSON.parse(byId("tape-data").textContent);
const START = { kind: "start", entry: null, text: "Only the inputs are known.", totals: [] };
const PHASES = { start: "Start", forward: "Forward", seed: "Backward", backward: "Backward" };
const bitsPanel = byId("bits");
const phone = matchMedia("not (min-width: 50rem)");
let position = 0;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function stateAfter(count) {
  const known = new Set([...entries.keys()].filter((i) => !entries[i].operands.length));
  const gradients = new Map();
  for (const step of steps.slice(0, count)) {
    if (step.kind === "forward") known.add(step.entry);
    if (step.kind === "seed") gradients.clear();
    for (const [index, total] of step.totals) gradients.set(index, total);
  }
  return { known, gradients };
}

function exactDecimal(significand, power) {
  if (power >= 0) return String(BigInt(significand) << BigInt(power));
  const digits = String(BigInt(significand) * 5n ** BigInt(-power)).padStart(1 - power, "0");
  return `${digits.slice(0, power)}.${digits.slice(power)}`.replace(/\.?0*$/, "");
}

function showBits(button, title, decimal, hex) {
  for (const other of byId("cards").querySelectorAll("button")) {
    other.setAttribute("aria-pressed", other === button);
  }
  const word = parseInt(hex, 16);
  const binary = word.toString(2).padStart(32, "0");
  const [sign, exponent, fraction] = [word >>> 31 ? "−" : "", (word >>> 23) & 255, word & 0x7fffff];
  const power = Math.max(exponent, 1) - 127;
  const exact = exactDecimal(exponent ? fraction + 2 ** 23 : fraction, power - 23);
  const field = (name, from, to) =>
    make("span", `field ${name}`, make("code", "", binary.slice(from, to)), make("small", "", name));
  const meaning = exponent === 255
    ? [`${title} is ${decimal}`]
    : [`${title} is exactly `, make("code", "", sign + exact)];
  // A phone has no room for a panel that floats, so it goes under the number's own card.
  (phone.matches ? button.closest(".card") : byId("cards")).after(bitsPanel);
  bitsPanel.replaceChildren(
    make("div", "fields", field("sign", 0, 1), field("exponent", 1, 9), field("fraction", 9, 32)),
    make("p", "", ...meaning),
  );
}

function grid(entry, kind, sample, isNew) {
  // A vector stands as a column, as it does in the formulas.
  const rows = entry.rank === 1 ? sample.rows.flat().map((cell) => [cell]) : sample.rows;
  const table = make("table", "", ...rows.map((row, i) => make("tr", "", ...row.map((cell, j) => {
    const index = [...Array(Math.max(entry.rank - 2, 0)).fill(0), i, j].slice(0, entry.rank);
    const element = entry.name + (entry.rank ? `[${index.join(", ")}]` : "");
    const title = kind === "value" ? element : `The gradient of ${element}`;
    const button = make("button", "", make("span", "", cell[0]), make("small", "", cell[1]));
    button.setAttribute("aria-label", `${title}: ${cell[0]}, bits ${cell[1]}`);
    button.addEventListener("click", () => showBits(button, title, ...cell));
    return make("td", "", button);
  }))));
  const caption = make("small", "", kind + (sample.whole ? "" : " (first elements)"));
  return make("div", `grid ${kind}${isNew ? " new" : ""}`, caption, table);
}

function card(index, step, { gradients }) {
  const entry = entries[index];
  const isResult = step.kind === "forward" && index === step.entry;
  const grids = [grid(entry, "value", entry.value, isResult)];
  if (gradients.has(index)) {
    const hasGrown = step.totals.some(([target]) => target === index);
    grids.push(grid(entry, "gradient", gradients.get(index), hasGrown));
  }
  const heading = make("p", "", make("b", "", entry.name), " ", make("small", "", entry.about));
  return make("div", "card", heading, make("div", "grids", ...grids));
}

function renamed(formula, names) {
  const copy = formula.cloneNode(true);
  const own = (name) => names.get(name) ?? name;
  for (const symbol of copy.querySelectorAll("mi")) {
    if (names.has(symbol.textContent)) symbol.setAttribute("mathvariant", "normal");
    symbol.textContent = own(symbol.textContent);
  }
  copy.setAttribute("alttext", copy.getAttribute("alttext").replace(/[A-Za-z]+/g, own));
  return copy;
}

// The formulas that the step applies: those of its lesson, in the graph's names.
function identity(step) {
  const label = step.kind === "forward" ? "Forward" : "Gradient";
  const names = new Map(step.names);
  const formulas = [];
  let section = "";
  for (const part of byId(`lesson-${step.lesson}`)?.children ?? []) {
    if (part.matches(".label")) section = part.textContent;
    if (part.matches("math") && section === label) formulas.push(renamed(part, names));
  }
  const hint = label === "Forward" ? "" : `${names.get("g")} is the gradient of ${entries[step.entry]?.name}`;
  const heading = make("p", "", make("b", "", step.lesson), " ", make("small", "", hint));
  return formulas.length ? [make("div", "card identity", heading, ...formulas)] : [];
}

// The step's rows in the table of every rounding, if the page has one.
function roundings() {
  const rows = byId("roundings")?.querySelector(`[data-step="${position}"]`);
  if (!rows) return [];
  const parts = [byId("roundings").querySelector("thead"), rows].map((part) => part.cloneNode(true));
  const table = make("div", "wide", make("table", "", ...parts));
  table.tabIndex = 0;
  return [make("div", "card rounded", table)];
}

// The tensors of a step, in the direction in which it works.
function involved(step) {
  if (step === START) return entries[steps[0]?.entry]?.operands ?? [];
  if (step.entry === null || step.kind === "seed") return step.totals.map(([index]) => index);
  const { operands } = entries[step.entry];
  return step.kind === "forward" ? [...operands, step.entry] : [step.entry, ...operands];
}

function drawGraph(step, { known, gradients }) {
  const graph = byId("graph");
  const reached = step.kind === "forward" ? involved(step) : step.totals.map(([index]) => index);
  for (const box of graph.querySelectorAll("[data-entry]")) {
    const index = Number(box.dataset.entry);
    box.classList.toggle("pending", !known.has(index));
    box.classList.toggle("current", index === step.entry);
    box.classList.toggle("reached", reached.includes(index));
    box.querySelector(".gradient").textContent = gradients.get(index)?.glance ?? "";
  }
  for (const edge of graph.querySelectorAll("path")) {
    const [from, to] = [Number(edge.dataset.from), Number(edge.dataset.to)];
    edge.classList.toggle("current", to === step.entry && reached.includes(from));
  }
  const frame = graph.getBoundingClientRect();
  for (const box of graph.querySelectorAll(`[data-entry="${step.entry ?? 0}"]`)) {
    const { left, top, width, height } = box.getBoundingClientRect();
    if (!width) continue; // the layout for the other kind of screen
    graph.scrollBy(
      left + width / 2 - frame.left - frame.width / 2,
      top + height - frame.top - frame.height + 12,
    );
  }
}

function go(wanted) {
  position = Math.min(Math.max(wanted, 0), steps.length);
  const step = steps[position - 1] ?? START;
  const state = stateAfter(position);
  const phase = `${PHASES[step.kind]} ${position}/${steps.length}`;
  const hadFocus = byId("cards").contains(document.activeElement);
  byId("tape").dataset.phase = PHASES[step.kind];
  byId("status").replaceChildren(make("b", "phase", phase), " ", step.text);
  byId("position").value = position;
  byId("position").setAttribute("aria-valuetext", phase);
  // Not `disabled`, which would drop the focus.
  byId("back").setAttribute("aria-disabled", position === 0);
  byId("next").setAttribute("aria-disabled", position === steps.length);
  byId("lesson").hidden = !step.lesson;
  byId("lesson").href = `#lesson-${step.lesson}`;
  byId("lesson").textContent = `Lesson: ${step.lesson}`;
  const cards = [...new Set(involved(step))].map((index) => card(index, step, state));
  byId("cards").replaceChildren(...identity(step), ...cards, ...roundings());
  bitsPanel.replaceChildren();
  const first = byId("cards").querySelector(".new button") ?? byId("cards").querySelector("button");
  first?.click();
  if (hadFocus) first?.focus({ preventScroll: true });
  drawGraph(step, state);
}

document.addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if (event.target.closest("details, .course, form, .wide")) return;
  const moves = { ArrowLeft: position - 1, ArrowRight: position + 1 };
  if (byId("tape").contains(event.target)) Object.assign(moves, { Home: 0, End: steps.length });
  if (!(event.key in moves)) return;
  event.preventDefault();
  go(moves[event.key]);
});
byId("cards").addEventListener("focusin", ({ target }) => {
  // The browser counts a button under a sticky bar as in view.
  if (target.matches(":focus-visible")) target.scrollIntoView({ block: "nearest" });
});
byId("back").addEventListener("click", () => go(position - 1));
byId("next").addEventListener("click", () => go(position + 1));
byId("position").addEventListener("input", (event) => go(Number(event.target.value)));
byId("position").max = steps.length;
document.body.classList.add("has-script");
// New numbers for the same expression are shown at the same step.
document.forms[0]?.addEventListener("submit", ({ target }) => {
  const { value, defaultValue } = target.elements.expression;
  target.action = value === defaultValue ? `/#step-${position}` : "/";
});
go(Number(location.hash.match(/^#step-(\d+)$/)?.[1] ?? 0));
