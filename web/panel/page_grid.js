import { filler, h } from "./dom.js";
import { size } from "./format.js";
import { pageSpan, pageState } from "./pages.js";

const LAYERS_NAMED = 5;
const TIP_GAP_PX = 8;
const GONE = "Its layers cannot be read: the model may be gone.";
const MOVED = "Its layers have moved since this map was drawn.";
const [MIN_CELL_PX, MAX_CELL_PX] = [5, 12];

/** A model's pages, one cell each. Pointing at a cell, or walking to it by key, names its layers. */
export class PageGrid {
  #client;
  #area;
  #model;
  #cells = [];
  #lit = [];
  #cursor = null;
  #layers = { layout: null, list: null, problem: null };
  #grid = h("div", { class: "pq-grid", tabindex: 0, role: "group" });
  #tip = h("div", { class: "pq-tip", role: "status", popover: "manual" });
  #fillTip = filler(this.#tip, tipContent);
  element = h("div", { class: "pq-pages" }, this.#grid, this.#tip);

  /** Cells shrink to keep the grid near `area` square pixels. */
  constructor(client, area) {
    this.#client = client;
    this.#area = area;
    this.#grid.addEventListener("pointerover", ({ target }) => {
      if (target !== this.#grid) this.#point(this.#cells.indexOf(target));
    });
    this.#grid.addEventListener("pointerleave", () => this.#point(null));
    this.#grid.addEventListener("focus", () => this.#point(this.#cursor ?? 0));
    this.#grid.addEventListener("blur", () => this.#point(null));
    this.#grid.addEventListener("keydown", (event) => this.#walk(event));
  }

  update(model) {
    this.#model = model;
    const count = model.pages.length;
    if (count !== this.#cells.length) this.#rebuild(count);
    this.#cells.forEach((cell, page) => {
      let classes = `pq-page pq-${pageState(model, page)}`;
      if (page < model.floor_pages) classes += " pq-floor";
      if (model.loaded && page === model.watermark_pages) classes += " pq-watermark";
      // Touching only the cells that changed is what keeps thousands of pages smooth.
      if (cell.className !== classes) cell.className = classes;
    });
    const resident = model.pages.filter(Boolean).length;
    this.#grid.setAttribute("aria-label", `${resident} of ${count} pages resident. Arrow keys name layers.`);
    this.#showTip();
  }

  #rebuild(count) {
    const side = Math.max(MIN_CELL_PX, Math.min(MAX_CELL_PX, Math.floor(Math.sqrt(this.#area / count)) - 2));
    this.#grid.style.setProperty("--pq-cell", `${side}px`);
    this.#grid.classList.toggle("pq-dense", side < 8);
    this.#cells = Array.from({ length: count }, () => h("i"));
    this.#grid.replaceChildren(...this.#cells);
    this.#cursor = null;
  }

  #walk(event) {
    const columns = getComputedStyle(this.#grid).gridTemplateColumns.split(" ").length;
    const moves = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns };
    const move = { ...moves, Home: -Infinity, End: Infinity }[event.key];
    if (move === undefined && event.key !== "Escape") return;
    // ComfyUI gives these keys meanings of its own.
    event.preventDefault();
    event.stopPropagation();
    this.#point(move ? Math.max(0, Math.min(this.#cells.length - 1, (this.#cursor ?? 0) + move)) : null);
  }

  #point(page) {
    this.#cursor = this.#cells[page] ? page : null;
    // A list that could not be had is asked for again the next time the pointer comes.
    if (page === null && this.#layers.problem) this.#layers = { layout: null };
    this.#showTip();
  }

  #showTip() {
    const [model, page] = [this.#model, this.#cursor];
    // A popover lies above the whole page, where no node or sidebar can clip it.
    if (this.#tip.isConnected) this.#tip.togglePopover(page !== null);
    for (const cell of this.#lit) delete cell.dataset.lit;
    this.#lit = [];
    if (page === null) return;

    if (this.#layers.layout !== model.layout) this.#fetchLayers();
    const here = this.#layers.list?.filter(({ span }) => span[0] <= page && page <= span[1]);
    const reach = [page, ...(here ?? []).flatMap(({ span }) => span)];
    this.#lit = this.#cells.slice(Math.min(...reach), Math.max(...reach) + 1);
    for (const cell of this.#lit) cell.dataset.lit = "layer";
    this.#cells[page].dataset.lit = "cursor";

    const { problem } = this.#layers;
    this.#fillTip({ page, state: pageState(model, page), kept: page < model.floor_pages, here, problem });
    this.#placeTip(this.#cells[page]);
  }

  /** Below the cell's row, or above it where the window ends. */
  #placeTip(cell) {
    const [row, grid] = [cell, this.#grid].map((element) => element.getBoundingClientRect());
    const { offsetWidth: width, offsetHeight: height } = this.#tip;
    const below = row.bottom + TIP_GAP_PX;
    const top = below + height <= innerHeight ? below : row.top - TIP_GAP_PX - height;
    const left = Math.min(Math.max(grid.left, row.right - width), innerWidth - width);
    this.#tip.style.top = `${Math.max(0, top)}px`;
    this.#tip.style.left = `${Math.max(0, left)}px`;
  }

  async #fetchLayers() {
    const { id, layout, page_bytes } = this.#model;
    const layers = (this.#layers = { layout, list: null, problem: null });
    try {
      const now = await this.#client.layers(id);
      if (now.layout !== layout) layers.problem = MOVED;
      else layers.list = now.layers.map((layer) => ({ ...layer, span: pageSpan(layer, page_bytes) }));
    } catch {
      layers.problem = GONE;
    }
    this.#showTip();
  }
}

function tipContent({ page, state, kept, here, problem }) {
  const title = h(
    "div",
    { class: "pq-row" },
    h("strong", {}, `Page ${page}`),
    h(
      "span",
      { class: "pq-key" },
      h("i", { class: `pq-page pq-${state}` }),
      state,
      kept ? ", in the floor" : "",
    ),
  );
  const note = (text) => h("div", { class: "pq-muted" }, text);
  if (!here) return [title, note(problem ?? "Reading layers…")];
  if (!here.length) return [title, note("No layer is stored here.")];

  const named = here.slice(0, LAYERS_NAMED).map((layer) => {
    const details = [layer.format, layer.kernel, size(layer.bytes)].filter(Boolean).join(" · ");
    return h("div", {}, h("div", { class: "pq-layer" }, layer.name), note(details));
  });
  const more = here.length - named.length;
  return [title, ...named, ...(more ? [note(`and ${more} more`)] : [])];
}
