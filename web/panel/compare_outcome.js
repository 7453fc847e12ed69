import { Callout } from "./callout.js";
import { Slider } from "./compare_slider.js";
import { h } from "./dom.js";
import { duration, size } from "./format.js";

const TONES = { faster: "good", even: "neutral", slower: "warning", failed: "error" };
const RUNS = [
  ["next", "Next run", "The models are loaded, and everything else runs again, as after a new prompt."],
  ["first", "First run", "Nothing is loaded. Both sides find the files as far in RAM as they fit."],
];
const PEAKS = [
  ["vram_bytes", "Peak VRAM"],
  ["ram_bytes", "Peak RAM"],
];
const PEAK_TIP = "All that was in use, by other programs too. Both sides fill memory that is free.";
const LEAST_SECONDS = 0.005;

export function button(label, onClick) {
  const element = h("button", { type: "button" }, label);
  element.addEventListener("click", onClick);
  return element;
}

/** What a finished comparison shows. `urlOf(side, result, frame)` is where a result is served. */
export function outcomeOf({ sides, notes, offers, report }, urlOf, onTry) {
  const [stock, ...ours] = sides;
  const labels = ours.map(({ label }) => label);
  const shown = chooser("Settings", labels, labels.length - 1, (index) =>
    againstStock(stock, ours[index], notes, (isStock, ...place) => urlOf(isStock ? 0 : index + 1, ...place)),
  );
  const tries = offers.map(({ label, settings }) => button(label, () => onTry(settings)));
  const more = h(
    "div",
    { class: "pq-compare-offers" },
    h("span", { class: "pq-muted" }, "Also try"),
    ...tries,
  );
  return [...shown, ...(tries.length ? [more] : []), reportView(report)];
}

/** A menu, if there is a choice, and the content of what is chosen. */
function chooser(name, labels, first, contentOf) {
  const content = h("div", { class: "pq-compare-part" }, ...contentOf(first));
  if (labels.length === 1) return [content];
  const menu = h("select", { "aria-label": name }, ...labels.map((label) => h("option", {}, label)));
  menu.selectedIndex = first;
  menu.addEventListener("change", () => content.replaceChildren(...contentOf(menu.selectedIndex)));
  menu.addEventListener("keydown", (event) => event.stopPropagation()); // ComfyUI has one-letter shortcuts.
  return [menu, content];
}

function againstStock(stock, side, notes, urlOf) {
  const verdict = new Callout();
  verdict.show(TONES[side.outcome], side.verdict);
  const failures = [stock, side]
    .filter(({ error }) => error)
    .map(({ label, error }) => `${label} failed. ${error.message}`);
  const remarks = [...failures, ...stock.warnings, ...side.warnings, ...notes];
  const labels = side.results.map(({ title, kind }, index) => `${index + 1}. The ${kind} of ${title}`);
  const results = labels.length
    ? chooser("Result", labels, 0, (index) => resultView(side, index, urlOf))
    : [];
  const list = h("ul", { class: "pq-compare-remarks" }, ...remarks.map((remark) => h("li", {}, remark)));
  return [verdict.element, list, ...results, table([stock, side])];
}

function resultView(side, index, urlOf) {
  const result = side.results[index];
  const { kind, distance, stock_index: stockIndex } = result;
  const sources = [
    ...(stockIndex === null ? [] : [{ label: "Stock", urlOf: (frame) => urlOf(true, stockIndex, frame) }]),
    { label: side.label, urlOf: (frame) => urlOf(false, index, frame) },
  ];
  const psnr = distance?.psnr == null ? "" : ` PSNR ${distance.psnr.toFixed(1)} dB.`;
  const text = distance?.text ?? `Stock made no such ${kind}.`;
  const words = h("p", { class: "pq-compare-distance" }, text, h("span", { class: "pq-muted" }, psnr));
  if (kind === "picture" || kind === "clip") return [new Slider(result, sources).element, words];
  return [...(kind === "latent" ? [] : sources.map((source) => player(kind, source))), words];
}

function player(kind, { label, urlOf }) {
  if (kind === "text") return h("a", { href: urlOf(0), target: "_blank" }, `Read the text of ${label}`);
  return h(
    "label",
    { class: "pq-muted" },
    label,
    h("audio", { controls: "", preload: "none", src: urlOf(0) }),
  );
}

function table(sides) {
  const row = (name, attributes, cells) =>
    h(
      "tr",
      attributes,
      h("th", { scope: "row" }, name),
      ...cells.map((cell) => h("td", { class: "pq-number" }, cell)),
    );
  const times = RUNS.flatMap(([key, name, title]) => {
    const runs = sides.map((side) => side[key]);
    const stages = Object.keys(runs.find(Boolean)?.stages ?? {});
    return [
      row(
        name,
        { class: "pq-compare-total", title },
        runs.map((run) => (run ? duration(run.seconds) : "failed")),
      ),
      ...stages
        .filter((stage) => runs.some((run) => run?.stages[stage] >= LEAST_SECONDS))
        .map((stage) =>
          row(
            stage,
            {},
            runs.map((run) => (run ? duration(run.stages[stage]) : "")),
          ),
        ),
    ];
  });
  const peaks = PEAKS.flatMap(([key, name]) => {
    const most = sides.map(({ first, next }) => Math.max(first?.[key] ?? 0, next?.[key] ?? 0));
    const cells = most.map((bytes) => (bytes ? size(bytes) : ""));
    return most.some(Boolean) ? [row(name, { class: "pq-compare-total", title: PEAK_TIP }, cells)] : [];
  });
  const head = h(
    "tr",
    {},
    h("td"),
    ...["Stock", "PagedQuant"].map((name) => h("th", { scope: "col" }, name)),
  );
  return h("table", {}, h("thead", {}, head), h("tbody", {}, ...times, ...peaks));
}

function reportView(report) {
  const text = h("pre", { class: "pq-report", tabindex: 0 }, report);
  const note = h(
    "p",
    { class: "pq-muted" },
    "It names the model files, and has no prompt text and no folders.",
  );
  const copy = button("Copy the report", async () => {
    // A page that is served to another machine without TLS has no clipboard.
    try {
      await navigator.clipboard.writeText(report);
      copy.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(text);
      copy.textContent = "Selected: copy it with Ctrl+C";
    }
  });
  const content = h("div", { class: "pq-compare-part" }, note, text, h("div", {}, copy));
  return h("details", {}, h("summary", {}, "For a bug report"), content);
}
