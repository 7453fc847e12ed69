import { h, setText } from "./dom.js";

/** The text report on a node that inspects or saves a file. */
export class NodeReport {
  #text = h("pre", { class: "pq-scroll pq-report" }, "Run the workflow to see the report here.");
  element = h("div", { class: "pq pq-node" }, this.#text);

  update(report) {
    setText(this.#text, report);
  }
}
