import { problemOf } from "./client.js";
import { h, setText } from "./dom.js";

const SHOWN_MS = 10_000;

/** Why a request has just failed. It goes by itself, since its cause may pass without a word to the panel. */
export class Problem {
  #timer;
  element = h("p", { class: "pq-problem", role: "alert" });

  show(error) {
    this.clear();
    setText(this.element, problemOf(error));
    this.#timer = setTimeout(() => this.clear(), SHOWN_MS);
  }

  clear() {
    clearTimeout(this.#timer);
    setText(this.element, "");
  }
}
