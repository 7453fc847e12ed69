import { h } from "./dom.js";

/** The line on a node that says when its result is not that of the latest prompt. */
export class Age {
  #hasResult = false;
  element = h("p", { class: "pq-age pq-muted", hidden: "" }, "From an earlier run");

  renew() {
    this.#hasResult = true;
    this.element.hidden = true;
  }

  outdate() {
    this.element.hidden = !this.#hasResult;
  }
}
