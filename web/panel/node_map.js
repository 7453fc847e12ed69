import { Age } from "./age.js";
import { Attention } from "./attention.js";
import { Blocks } from "./blocks.js";
import { Callout } from "./callout.js";
import { h, setText, ViewList } from "./dom.js";
import { PageGrid } from "./page_grid.js";
import { busiestFirst, modelKey, pageLegend, residentText } from "./pages.js";
import { Rewrites } from "./rewrites.js";

const GRID_AREA = 20_000;

/** The compact map on a VBARStats node: the snapshot that the node took, not a live one. */
export class NodeMap {
  age = new Age();
  #callout = new Callout();
  #models;

  constructor(client) {
    this.#models = new ViewList(modelKey, () => new CompactModel(client));
    const content = h("div", { class: "pq-scroll" }, this.#callout.element, this.#models.element);
    this.element = h("div", { class: "pq pq-node" }, this.age.element, content, pageLegend());
    this.#callout.show("neutral", "Run the workflow to see each model's pages here.");
  }

  update(snapshot) {
    this.#models.update(busiestFirst(snapshot.models));
    this.#callout.showAdvice(snapshot.advice);
    this.age.renew();
  }
}

class CompactModel {
  #name = h("h3");
  #resident = h("span", { class: "pq-muted pq-number" });
  #grid;
  #blocks = new Blocks();
  #rewrites = new Rewrites();
  #attention = new Attention();

  constructor(client) {
    this.#grid = new PageGrid(client, GRID_AREA);
    const heading = h("div", { class: "pq-row" }, this.#name, this.#resident);
    this.element = h(
      "section",
      { class: "pq-compact" },
      heading,
      this.#grid.element,
      this.#blocks.element,
      this.#rewrites.element,
      this.#attention.element,
    );
  }

  update(model) {
    setText(this.#name, model.title);
    setText(this.#resident, `${model.matmul ? `matmul ${model.matmul} · ` : ""}${residentText(model)}`);
    this.#grid.update(model);
    this.#blocks.update(model);
    this.#rewrites.update(model);
    this.#attention.update(model);
  }
}
