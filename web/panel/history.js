import { filler, h, setText } from "./dom.js";
import { ago, duration, size } from "./format.js";

const STEPS_DRAWN = 32;
const STEPS_LISTED = 3;
const EVICTIONS_LISTED = 4;

// [heading, swatch, text of a step]
const COLUMNS = [
  ["Step", null, (step) => String(step.index)],
  ["Time", "pq-compute", (step) => duration(step.seconds)],
  ["Stall", "pq-stall", (step) => duration(step.stall_seconds)],
  ["From RAM", null, (step) => size(step.ram_bytes)],
  ["From file", null, (step) => size(step.disk_bytes)],
];

/** A model's last steps and evictions. */
export class History {
  #chart = h("div", { class: "pq-chart", "aria-hidden": true });
  #rows = h("tbody");
  #steps = h("div", { class: "pq-steps" }, this.#chart, h("table", {}, tableHead(), this.#rows));
  #count = h("span", { class: "pq-muted pq-number" });
  #list = h("ul");
  #evictions = h(
    "details",
    { class: "pq-evictions", open: "" },
    h("summary", {}, "Last evictions", this.#count),
    this.#list,
  );
  #fillChart = filler(this.#chart, bars);
  #fillRows = filler(this.#rows, (steps) => steps.map(stepRow));
  #fillList = filler(this.#list, (evictions) => evictions.map(evictionRow));
  element = h("div", { class: "pq-history" }, this.#steps, this.#evictions);

  update({ steps, recent_evictions, evictions }, now) {
    this.#steps.hidden = !steps.length;
    this.#chart.hidden = steps.length < 2;
    this.#evictions.hidden = !recent_evictions.length;
    this.element.hidden = this.#steps.hidden && this.#evictions.hidden;
    this.#fillChart(steps.slice(-STEPS_DRAWN));
    this.#fillRows(steps.slice(-STEPS_LISTED).reverse());
    setText(this.#count, `${evictions} ${evictions === 1 ? "page" : "pages"} in all`);
    const latest = recent_evictions.slice(-EVICTIONS_LISTED).reverse();
    this.#fillList(latest.map(({ time, bytes, cause }) => ({ when: ago(now - time), bytes, cause })));
  }
}

function tableHead() {
  const cells = COLUMNS.map(([heading, swatch]) =>
    h("th", { scope: "col" }, swatch ? h("i", { class: `pq-swatch ${swatch}` }) : "", heading),
  );
  return h("thead", {}, h("tr", {}, ...cells));
}

function stepRow(step) {
  return h("tr", {}, ...COLUMNS.map(([, , text]) => h("td", {}, text(step))));
}

function bars(steps) {
  const times = steps.map((step) => step.seconds).sort((a, b) => a - b);
  // A first step that loads the model would flatten the rest, so such a bar is cut off and marked.
  const top = Math.min(times.at(-1), 2 * times[times.length >> 1]) || 1;
  return steps.map((step) => {
    const stall = h("i", { class: "pq-stall" });
    stall.style.height = `${Math.min(100, (100 * step.stall_seconds) / (step.seconds || 1))}%`;
    const title = COLUMNS.map(([heading, , text]) => `${heading}: ${text(step)}`).join("\n");
    const bar = h("div", { class: step.seconds > top ? "pq-compute pq-cut" : "pq-compute", title }, stall);
    bar.style.height = `${Math.min(100, (100 * step.seconds) / top)}%`;
    return bar;
  });
}

function evictionRow({ when, bytes, cause }) {
  return h(
    "li",
    {},
    h("span", { class: "pq-number" }, size(bytes)),
    h("span", {}, cause),
    h("span", { class: "pq-muted pq-number" }, when),
  );
}
