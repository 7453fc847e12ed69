import { h, setText } from "./dom.js";

const TEXTS = {
  off: "Turn the switch on and run any workflow as it is, or use Load Quantized Model in one.",
  on: "The switch is on. Run any workflow, and its pages appear here as they fill.",
};

/** What stands in the place of the models while there are none. It offers the switch. */
export class EmptyState {
  #text = h("p", { class: "pq-muted" });
  #offer = h("button", { type: "button", class: "pq-primary" }, "Run my workflows on PagedQuant");
  element = h(
    "section",
    { class: "pq-empty" },
    h(
      "div",
      { "aria-hidden": true },
      ...Array.from({ length: 18 }, () => h("i", { class: "pq-page pq-absent" })),
    ),
    h("h3", {}, "No paged model is loaded"),
    this.#text,
    this.#offer,
  );

  constructor(turnOn) {
    this.#offer.addEventListener("click", turnOn);
  }

  update({ take_over }) {
    setText(this.#text, take_over ? TEXTS.on : TEXTS.off);
    this.#offer.hidden = take_over;
  }
}
