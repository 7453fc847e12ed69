import { Refusal } from "./client.js";
import { filler, h, setText } from "./dom.js";
import { ago, deviceName, size } from "./format.js";
import { History } from "./history.js";
import { PageGrid } from "./page_grid.js";
import { residentText } from "./pages.js";

const GRID_AREA = 52_000;
const STALE_SECONDS = 5;
const NOTICE_MS = 6000;

// [route, label, what it does, what to say once it is done]
const ACTIONS = [
  [
    "prioritize",
    "Prioritize",
    "Put this model ahead of others of the same priority",
    "First in line from its next step.",
  ],
  ["release", "Release", "Free this model's pages; it loads again when it next runs", "Released."],
];

/** One model in the panel. */
export class ModelView {
  #client;
  #id;
  #grid;
  #noticeTimer;
  #name = h("h3");
  #facts = h("span", { class: "pq-muted" });
  #resident = h("span", { class: "pq-number" });
  #marks = h("ul", { class: "pq-marks" });
  #fillMarks = filler(this.#marks, (marks) => marks.map(markEntry));
  #remark = h("p", { class: "pq-muted" });
  #history = new History();
  #notice = h("span", { class: "pq-notice pq-muted", role: "status" });

  constructor(client) {
    this.#client = client;
    this.#grid = new PageGrid(client, GRID_AREA);
    const buttons = ACTIONS.map(([action, label, title, done]) => {
      const button = h("button", { type: "button", title }, label);
      button.addEventListener("click", () => this.#send(action, done));
      return button;
    });
    this.element = h(
      "article",
      { class: "pq-model" },
      h("header", {}, this.#name, h("div", { class: "pq-row" }, this.#resident, this.#facts)),
      this.#grid.element,
      this.#marks,
      this.#remark,
      this.#history.element,
      h("footer", {}, ...buttons, this.#notice),
    );
  }

  update(model, snapshot) {
    this.#id = model.id;
    setText(this.#name, model.name);
    setText(this.#resident, `${residentText(model)} resident`);
    setText(this.#facts, facts(model, snapshot).join(" · "));
    this.#grid.update(model);
    this.#fillMarks(marks(model));
    setText(this.#remark, remark(model, snapshot));
    this.#history.update(model, snapshot.time);
  }

  async #send(action, done) {
    clearTimeout(this.#noticeTimer);
    setText(this.#notice, "Waiting for a safe moment…");
    let text;
    try {
      const status = await this.#client.command(action, this.#id);
      text = status === "done" ? done : "Queued for the next pause in the run.";
    } catch (error) {
      text = error instanceof Refusal ? error.message : "ComfyUI did not answer.";
    }
    setText(this.#notice, text);
    clearTimeout(this.#noticeTimer);
    this.#noticeTimer = setTimeout(() => setText(this.#notice, ""), NOTICE_MS);
  }
}

function facts(model, snapshot) {
  return [
    model.priority !== "normal" && `${model.priority} priority`,
    snapshot.devices.length > 1 && deviceName(model.device),
    model.owner === "comfy" ? "paged by ComfyUI" : `${size(model.page_bytes)} pages`,
  ].filter(Boolean);
}

function marks({ pages, page_bytes, watermark_pages, cap_pages, floor_pages }) {
  const capped = cap_pages !== null && cap_pages <= watermark_pages;
  const level = `${size(watermark_pages * page_bytes)} (${capped ? "your cap" : "automatic"})`;
  return [
    ["watermark", "Watermark", watermark_pages < pages.length ? level : "above the last page"],
    ...(floor_pages ? [["floor", "Floor", size(floor_pages * page_bytes)]] : []),
  ];
}

function markEntry([kind, label, value]) {
  return h("li", {}, h("i", { class: `pq-mark-${kind}` }), h("span", { class: "pq-muted" }, label), value);
}

/** What is worth saying about this model beyond the sentence at the top of the panel. */
function remark(model, snapshot) {
  const age = snapshot.time - (model.sampled_at ?? snapshot.time);
  if (age > STALE_SECONDS) {
    return `As seen ${ago(age)}. It updates between prompts, and between steps if it passes through Set VRAM Watermark.`;
  }
  if (model.replay?.disabled) return `Replay is off: ${model.replay.disabled}`;
  const limited = !["nothing", "unknown"].includes(model.advice.limit);
  return limited && model.advice.text !== snapshot.advice.text ? model.advice.text : "";
}
