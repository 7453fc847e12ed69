import { Callout } from "./callout.js";
import { CardBar, RamBar } from "./card_bar.js";
import { Refusal } from "./client.js";
import { compareView } from "./compare_view.js";
import { DoctorView } from "./doctor_view.js";
import { filler, h, setText, ViewList } from "./dom.js";
import { EmptyState } from "./empty_state.js";
import { size } from "./format.js";
import { ModelView } from "./model_view.js";
import { busiestFirst, modelKey, pageLegend } from "./pages.js";
import { pollWhileVisible } from "./poller.js";
import { SwitchView } from "./switch_view.js";

/** The sidebar tab. It polls by itself whenever its element can be seen. */
export class Panel {
  #client;
  #status = h("span", { class: "pq-status", role: "status" }, "Connecting");
  #callout = new Callout();
  #devices = new ViewList(
    ({ device }) => device,
    () => new CardBar(),
  );
  #ram = new ViewList(
    () => "ram",
    () => new RamBar(),
  );
  #models = new ViewList(modelKey, () => new ModelView(this.#client, (to) => this.#switch.send(to)));
  #switch;
  #empty = new EmptyState(() => this.#switch.send({ take_over: true }));
  #unpaged = h("section", { class: "pq-unpaged" });
  #fillUnpaged = filler(this.#unpaged, unpagedContent);
  #legend = pageLegend();
  #data = h(
    "div",
    { class: "pq-data", hidden: "" },
    this.#devices.element,
    this.#ram.element,
    this.#empty.element,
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

  /** `commands` act on the open workflow, and each gets a button. */
  constructor(client, commands = []) {
    this.#client = client;
    this.#switch = new SwitchView(client, (settings) => this.#empty.update(settings));
    this.#callout.element.before(this.#switch.element);
    this.#data.before(compareView.element);
    if (commands.length) this.#data.append(swapButtons(commands));
    this.#data.append(new DoctorView(client).element);
    this.#switch.element.hidden = this.#callout.element.hidden = this.#legend.hidden = true;
    this.element.addEventListener("keydown", keepTypingInMenus);
    pollWhileVisible(this.element, () => this.#poll());
  }

  async #poll() {
    const askedAt = performance.now();
    let snapshot;
    try {
      snapshot = await this.#client.stats();
    } catch (error) {
      this.#showOffline(error);
      return false;
    }
    this.#switch.update(snapshot.switch, askedAt);
    this.#show(snapshot);
    return true;
  }

  #show(snapshot) {
    const empty = !snapshot.models.length;
    this.#setLive(true);
    this.#data.hidden = this.#switch.element.hidden = false;
    this.#empty.element.hidden = !empty;
    this.#legend.hidden = empty;
    this.#showVerdict(snapshot, empty);
    this.#devices.update(snapshot.devices);
    // Where the processor is a device, its own bar shows the RAM.
    const showsRam = snapshot.ram && !snapshot.devices.some(({ device }) => device === "cpu");
    this.#ram.element.hidden = !showsRam;
    this.#ram.update(showsRam ? [snapshot.ram] : []);
    this.#models.update(busiestFirst(snapshot.models), snapshot);
    this.#fillUnpaged(snapshot.unpaged_models);
  }

  #showVerdict({ advice, failure }, empty) {
    this.#callout.element.hidden = empty && !failure && advice.limit === "unknown";
    if (failure) this.#callout.show("error", `The last prompt failed in ${failure.node}: ${failure.text}`);
    else this.#callout.showAdvice(advice);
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
    this.#data.inert = this.#switch.element.inert = !live;
  }
}

/** ComfyUI takes plain keys for its shortcuts everywhere but in text fields. */
function keepTypingInMenus(event) {
  const isTyping = !(event.ctrlKey || event.metaKey || event.key === "Escape");
  if (isTyping && event.target.matches("select")) event.stopPropagation();
}

function swapButtons(commands) {
  const buttons = commands.map((command) => {
    const button = h("button", { type: "button" }, command.label);
    // The second click of a double click would act on the copy.
    button.addEventListener("click", ({ detail }) => detail > 1 || command.function());
    return button;
  });
  const note = h("p", { class: "pq-muted" }, "Each opens a copy in a new tab, with other loader nodes.");
  return h("section", { class: "pq-swaps" }, h("h3", {}, "This workflow"), note, ...buttons);
}

function unpagedContent(models) {
  if (!models.length) return [];
  const rows = models.map((model) =>
    h(
      "li",
      { class: "pq-row" },
      h("span", {}, model.title),
      h("span", { class: "pq-number" }, size(model.loaded_bytes)),
    ),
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
