import { Age } from "./age.js";
import { h, setText } from "./dom.js";

/** The text report on a node that inspects or saves a file. */
export class NodeReport {
  age = new Age();
  #text = h("pre", { class: "pq-scroll pq-report" }, "Run the workflow to see the report here.");
  element = h("div", { class: "pq pq-node" }, this.age.element, this.#text);

  update(report) {
    if (this.#text.textContent !== report) this.#text.scrollTop = 0;
    setText(this.#text, report);
    this.age.renew();
  }
}
