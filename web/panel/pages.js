import { h } from "./dom.js";
import { sizeOf } from "./format.js";

const RESIDENT = 1;
const PINNED = 2;

// By the number of a page's tier.
const STREAMED_STATES = ["disk", "cached", "streamed"];

const MEANINGS = {
  resident: "In memory, ready to use",
  pinned: "In memory and in use, so it cannot be evicted",
  streamed: "Above the watermark: copied in again for every step, from locked RAM",
  cached: "Streamed from RAM that is not locked, which is slower",
  disk: "Streamed from the disk, since RAM has no room for it",
  absent: "Not in memory; it loads when the model next runs",
};

export function pageState(model, page) {
  const flags = model.pages[page];
  if (flags & RESIDENT) return flags & PINNED ? "pinned" : "resident";
  if (!model.loaded || page < model.watermark_pages) return "absent";
  return STREAMED_STATES[model.page_tiers?.[page]] ?? "streamed";
}

/** The first and last page that hold some of a layer. */
export function pageSpan(layer, pageBytes) {
  return [Math.floor(layer.offset / pageBytes), Math.floor((layer.offset + layer.bytes - 1) / pageBytes)];
}

export function residentText(model) {
  // The last page is counted whole, though the model ends inside it.
  return sizeOf(Math.min(model.resident_bytes, model.total_bytes), model.total_bytes);
}

/** Puts the diffusion model on top, in an order that stays put while models take turns. */
export function busiestFirst(models) {
  const stepsRun = (model) => (model.steps.at(-1)?.index ?? -1) + 1;
  return [...models].sort((a, b) => stepsRun(b) - stepsRun(a) || b.total_bytes - a.total_bytes);
}

export function modelKey(model) {
  return model.id;
}

export function pageLegend() {
  const entries = Object.entries(MEANINGS).map(([state, title]) =>
    h("li", { title }, h("i", { class: `pq-page pq-${state}` }), state),
  );
  return h("ul", { class: "pq-legend", "aria-label": "Page states" }, ...entries);
}
