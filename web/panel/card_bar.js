import { h, setText } from "./dom.js";
import { deviceName, size, sizeOf } from "./format.js";

// [field, label, meaning], in the bar's order.
const CARD_PARTS = [
  ["paged", "PagedQuant", "Our models' pages, staging buffers and LoRAs"],
  ["host", "Stock weights", "Weights that ComfyUI manages itself"],
  ["activation", "Activations", "Working memory that torch holds, in use or cached"],
  ["other", "Other programs", "Other programs, the display and the driver"],
  ["free", "Free", "Not in use"],
];
const RAM_PARTS = [
  ["locked", "Locked weights", "What PagedQuant has locked, so that the card can copy it at full speed"],
  ["other", "In use", "The rest of ComfyUI, other programs and the system"],
  [
    "free",
    "Free or cache",
    "Available. The system caches files here, among them weights that are not locked",
  ],
];

/** Who holds some memory. */
class MemoryBar {
  #name = h("h3");
  #used = h("span", { class: "pq-muted pq-number" });
  #parts;

  constructor(parts, kind) {
    this.#parts = parts.map(([field, label, title]) => {
      const value = h("span", { class: "pq-number" });
      const swatch = h("i", { class: `pq-swatch pq-part-${field}` });
      return {
        field: `${field}_bytes`,
        value,
        segment: h("i", { class: `pq-part-${field}`, title: label }),
        entry: h("li", { title }, swatch, h("span", { class: "pq-muted" }, label), value),
      };
    });
    this.element = h(
      "section",
      { class: kind },
      h("div", { class: "pq-row" }, this.#name, this.#used),
      h("div", { class: "pq-bar", "aria-hidden": true }, ...this.#parts.map(({ segment }) => segment)),
      h("ul", { class: "pq-parts" }, ...this.#parts.map(({ entry }) => entry)),
    );
  }

  show(name, memory) {
    setText(this.#name, name);
    setText(this.#used, `${sizeOf(memory.total_bytes - memory.free_bytes, memory.total_bytes)} used`);
    for (const { field, value, segment } of this.#parts) {
      setText(value, size(memory[field]));
      segment.hidden = !memory[field];
      segment.style.flexGrow = (100 * memory[field]) / memory.total_bytes;
    }
  }
}

export class CardBar extends MemoryBar {
  constructor() {
    super(CARD_PARTS, "pq-device");
  }

  update(device) {
    this.show(deviceName(device.device), device);
  }
}

export class RamBar extends MemoryBar {
  constructor() {
    super(RAM_PARTS, "pq-ram");
  }

  update(ram) {
    this.show(deviceName("cpu"), ram);
  }
}
