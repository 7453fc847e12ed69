import { h, setText } from "./dom.js";
import { deviceName, size, sizeOf } from "./format.js";

// [field, label, meaning], in the bar's order.
const PARTS = [
  ["paged", "PagedQuant", "Our models' pages, staging buffers and LoRAs"],
  ["host", "Stock weights", "Weights that ComfyUI manages itself"],
  ["activation", "Activations", "Working memory that torch holds, in use or cached"],
  ["other", "Other programs", "Other programs, the display and the driver"],
  ["free", "Free", "Not in use"],
];

/** Who holds a device's memory. */
export class CardBar {
  #name = h("h3");
  #used = h("span", { class: "pq-muted pq-number" });
  #parts = PARTS.map(([field, label, title]) => {
    const value = h("span", { class: "pq-number" });
    const swatch = h("i", { class: `pq-swatch pq-part-${field}` });
    return {
      field: `${field}_bytes`,
      value,
      segment: h("i", { class: `pq-part-${field}`, title: label }),
      entry: h("li", { title }, swatch, h("span", { class: "pq-muted" }, label), value),
    };
  });
  element = h(
    "section",
    { class: "pq-device" },
    h("div", { class: "pq-row" }, this.#name, this.#used),
    h("div", { class: "pq-bar", "aria-hidden": true }, ...this.#parts.map(({ segment }) => segment)),
    h("ul", { class: "pq-parts" }, ...this.#parts.map(({ entry }) => entry)),
  );

  update(device) {
    setText(this.#name, deviceName(device.device));
    setText(this.#used, `${sizeOf(device.total_bytes - device.free_bytes, device.total_bytes)} used`);
    for (const { field, value, segment } of this.#parts) {
      setText(value, size(device[field]));
      segment.hidden = !device[field];
      segment.style.flexGrow = (100 * device[field]) / device.total_bytes;
    }
  }
}
