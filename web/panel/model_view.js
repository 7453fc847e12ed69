import { Attention } from "./attention.js";
import { Blocks } from "./blocks.js";
import { problemOf } from "./client.js";
import { filler, h, setText } from "./dom.js";
import { ago, deviceName, size } from "./format.js";
import { History } from "./history.js";
import { PageGrid } from "./page_grid.js";
import { residentText } from "./pages.js";
import { Rewrites } from "./rewrites.js";

const GRID_AREA = 52_000;
const STALE_SECONDS = 5;
const NOTICE_MS = 6000;

const QUEUED = "Queued for the next pause in the run.";
const ORDINALS = { one: "st", two: "nd", few: "rd", other: "th" };
const ordinalRules = new Intl.PluralRules("en", { type: "ordinal" });

// By route: its label, what it does, and what to say once it is done.
const ACTIONS = {
  prioritize: {
    label: "Prioritize",
    title: "Put this model ahead of others of the same priority",
    done: "First of its priority, until another model loads.",
  },
  release: {
    label: "Release",
    title: "Free this model's pages; it loads again when it next runs",
    done: "Released.",
  },
};

/** One model in the panel. */
export class ModelView {
  #client;
  #id;
  #grid;
  #noticeTimer;
  #waiting = false;
  #name = h("h3");
  #facts = h("span", { class: "pq-muted" });
  #resident = h("span", { class: "pq-number" });
  #marks = h("ul", { class: "pq-marks" });
  #fillMarks = filler(this.#marks, (marks) => marks.map(markEntry));
  #blocks = new Blocks();
  #rewrites = new Rewrites();
  #attention;
  #remark = h("p", { class: "pq-muted" });
  #history = new History();
  #notice = h("span", { class: "pq-notice pq-muted", role: "status" });

  /** `setSwitch` takes changes to the switch's settings. */
  constructor(client, setSwitch) {
    this.#client = client;
    this.#attention = new Attention(() => setSwitch({ attention: "int8" }));
    this.#grid = new PageGrid(client, GRID_AREA);
    const buttons = Object.entries(ACTIONS).map(([action, { label, title }]) => {
      const button = h("button", { type: "button", title }, label);
      button.addEventListener("click", () => this.#send(action));
      return button;
    });
    this.element = h(
      "article",
      { class: "pq-model" },
      h("header", {}, this.#name, h("div", { class: "pq-row" }, this.#resident, this.#facts)),
      this.#grid.element,
      this.#marks,
      this.#blocks.element,
      this.#rewrites.element,
      this.#attention.element,
      this.#remark,
      this.#history.element,
      h("footer", {}, ...buttons, this.#notice),
    );
  }

  update(model, snapshot) {
    this.#id = model.id;
    setText(this.#name, model.title);
    setText(this.#resident, `${residentText(model)} resident`);
    setText(this.#facts, facts(model, snapshot).join(" · "));
    this.#grid.update(model);
    this.#fillMarks(marks(model));
    this.#blocks.update(model);
    this.#rewrites.update(model);
    this.#attention.update(model, snapshot.switch);
    setText(this.#remark, remark(model, snapshot));
    this.#history.update(model, snapshot.time);
    this.#follow(model.command);
  }

  /** The server knows whether a command still waits, whichever window sent it. */
  #follow(command) {
    const waited = this.#waiting;
    this.#waiting = command?.status === "queued";
    if (this.#waiting) this.#say(`${ACTIONS[command.action].label}: ${QUEUED}`, { lasting: true });
    else if (waited && command) this.#say(command.error ?? ACTIONS[command.action].done);
  }

  async #send(action) {
    this.#say("Waiting for a safe moment…", { lasting: true });
    try {
      const status = await this.#client.command(action, this.#id);
      this.#waiting = true;
      this.#follow({ action, status });
    } catch (error) {
      this.#say(problemOf(error));
    }
  }

  #say(text, { lasting = false } = {}) {
    clearTimeout(this.#noticeTimer);
    setText(this.#notice, text);
    if (!lasting) this.#noticeTimer = setTimeout(() => setText(this.#notice, ""), NOTICE_MS);
  }
}

function facts(model, snapshot) {
  const rivals = snapshot.models.filter(({ place, device }) => place && device === model.device).length;
  return [
    model.place && rivals > 1 && `${model.place}${ORDINALS[ordinalRules.select(model.place)]} in line`,
    model.priority !== "normal" && `${model.priority} priority`,
    model.matmul && `matmul ${model.matmul}`,
    snapshot.devices.length > 1 && deviceName(model.device),
    model.owner === "comfy" ? "paged by ComfyUI" : `${size(model.page_bytes)} pages`,
  ].filter(Boolean);
}

function marks(model) {
  const floor = model.floor_pages ? [["floor", "Floor", size(model.floor_pages * model.page_bytes)]] : [];
  const rate = model.disk_bytes_per_second;
  const disk = rate ? [["disk", "Disk", `${size(rate)}/s`]] : [];
  return [["watermark", "Watermark", watermarkText(model)], ...floor, ...disk];
}

function watermarkText({ pages, page_bytes, watermark_pages, cap_pages, loaded }) {
  const cap = cap_pages === null ? null : size(cap_pages * page_bytes);
  // A model that is not in use has no level of its own. Its next run starts from the cap.
  if (!loaded || watermark_pages === cap_pages) return cap ? `${cap} (your cap)` : "automatic";
  const level = watermark_pages < pages.length ? size(watermark_pages * page_bytes) : "above the last page";
  return `${level} (${cap ? `your cap is ${cap}` : "automatic"})`;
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
  return limited && !snapshot.advice.text.startsWith(model.advice.text) ? model.advice.text : "";
}
