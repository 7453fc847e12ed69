import { Callout } from "./callout.js";
import { CardBar } from "./card_bar.js";
import { Refusal } from "./client.js";
import { filler, h, setText, ViewList } from "./dom.js";
import { size } from "./format.js";
import { ModelView } from "./model_view.js";
import { busiestFirst, modelKey, pageLegend } from "./pages.js";
import { pollWhileVisible } from "./poller.js";

/** The sidebar tab. It polls by itself whenever its element can be seen. */
export class Panel {
  #client;
  #status = h("span", { class: "pq-status", role: "status" }, "Connecting");
  #callout = new Callout();
  #devices = new ViewList(
    ({ device }) => device,
    () => new CardBar(),
  );
  #models = new ViewList(modelKey, () => new ModelView(this.#client));
  #empty = emptyState();
  #unpaged = h("section", { class: "pq-unpaged" });
  #fillUnpaged = filler(this.#unpaged, unpagedContent);
  #legend = pageLegend();
  #data = h(
    "div",
    { class: "pq-data", hidden: "" },
    this.#devices.element,
    this.#empty,
    this.#models.element,
    this.#unpaged,
  );
  element = h(
    "div",
    { class: "pq pq-panel" },
    h("header", { class: "pq-row" }, h("h2", {}, "PagedQuant"), this.#status),
    h("div", { class: "pq-scroll" }, this.#callout.element, this.#data),
    this.#legend,
  );

  constructor(client) {
    this.#client = client;
    this.#callout.element.hidden = this.#legend.hidden = true;
    pollWhileVisible(this.element, () => this.#poll());
  }

  async #poll() {
    let snapshot;
    try {
      snapshot = await this.#client.stats();
    } catch (error) {
      this.#showOffline(error);
      return false;
    }
    this.#show(snapshot);
    return true;
  }

  #show(snapshot) {
    const empty = !snapshot.models.length;
    this.#setLive(true);
    this.#data.hidden = false;
    this.#empty.hidden = !empty;
    this.#callout.element.hidden = this.#legend.hidden = empty;
    this.#callout.showAdvice(snapshot.advice);
    this.#devices.update(snapshot.devices);
    this.#models.update(busiestFirst(snapshot.models), snapshot);
    this.#fillUnpaged(snapshot.unpaged_models);
  }

  #showOffline(error) {
    const cause = error instanceof Refusal ? error.message : "ComfyUI is not answering. Is it still running?";
    const stale = this.#data.hidden ? "" : " Below is the last state it sent.";
    this.#setLive(false);
    this.#callout.element.hidden = false;
    this.#callout.show("error", `No statistics: ${cause} The panel keeps trying.${stale}`);
  }

  #setLive(live) {
    setText(this.#status, live ? "Live" : "Disconnected");
    this.element.dataset.connection = live ? "live" : "lost";
    this.#data.inert = !live;
  }
}

function emptyState() {
  const strong = (text) => h("strong", {}, text);
  return h(
    "section",
    { class: "pq-empty" },
    h(
      "div",
      { "aria-hidden": true },
      ...Array.from({ length: 18 }, () => h("i", { class: "pq-page pq-absent" })),
    ),
    h("h3", {}, "No paged model is loaded"),
    h(
      "p",
      { class: "pq-muted" },
      "Put ",
      strong("Load Quantized Model"),
      " in place of Load Diffusion Model and run the workflow. Its pages appear here as they fill.",
    ),
  );
}

function unpagedContent(models) {
  if (!models.length) return [];
  const rows = models.map(({ name, loaded_bytes }) =>
    h("li", { class: "pq-row" }, h("span", {}, name), h("span", { class: "pq-number" }, size(loaded_bytes))),
  );
  return [
    h("h3", {}, "Not paged"),
    h(
      "p",
      { class: "pq-muted" },
      "ComfyUI loaded these without dynamic VRAM, so they have no pages and no watermark.",
    ),
    h("ul", {}, ...rows),
  ];
}
