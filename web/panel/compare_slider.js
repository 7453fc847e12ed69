import { h, setText } from "./dom.js";

// A workflow that hands its frames straight to another pack's saver does not say their rate.
const ASSUMED_RATE = 16;
// With no rate and fewer frames than this, they are a batch of pictures, which is not played.
const FEWEST_TO_PLAY = 9;

/** Stock's picture or clip to the left of a line that the user drags, and ours to its right. */
export class Slider {
  #sources;
  #count;
  #rate;
  #wanted;
  #playing = null;
  #pictures = h("div", { class: "pq-compare-pictures" });
  #stage = h("div", { class: "pq-compare-stage" }, this.#pictures);
  #frame = h("input", { type: "range", "aria-label": "Frame" });
  #number = h("span", { class: "pq-number pq-muted" });
  #play = h("button", { type: "button" }, "Play");
  #pixels = h("button", { type: "button", "aria-pressed": false, hidden: "" }, "Actual size");
  #enlarge = h("button", { type: "button" }, "Enlarge");
  #dialog = h("dialog", { class: "pq-compare-dialog" });
  #viewer = h("div", { class: "pq-compare-viewer" });
  element = h("div", {}, this.#viewer, this.#dialog);

  /** `sources` are one or two of `{ label, urlOf(frame) }`. It opens on the frame that differs most. */
  constructor({ shape: [count, height, width], rate, distance }, sources) {
    this.#sources = sources;
    this.#count = count;
    this.#rate = rate ?? ASSUMED_RATE;
    this.#stage.style.setProperty("--pq-ratio", width / height);
    this.#stage.style.setProperty("--pq-width", `${width / devicePixelRatio}px`);
    if (sources.length > 1) this.#stage.append(this.#divider());

    Object.assign(this.#frame, { min: 0, max: count - 1, hidden: count === 1 });
    this.#number.hidden = count === 1;
    this.#play.hidden = count < (rate ? 2 : FEWEST_TO_PLAY);
    this.#frame.addEventListener("input", () => {
      this.#setPlaying(false);
      this.#show(this.#frame.valueAsNumber);
    });
    this.#play.addEventListener("click", () => this.#setPlaying(!this.#playing));
    this.#pixels.addEventListener("click", () => this.#setActualSize(this.#pixels.ariaPressed !== "true"));
    this.#enlarge.addEventListener("click", () => (this.#dialog.open ? this.#dialog.close() : this.#open()));
    this.#dialog.addEventListener("close", () => this.#shrink());
    // ComfyUI's shortcuts would act on the canvas behind, and take Escape.
    this.element.addEventListener("keydown", (event) => event.stopPropagation());

    const controls = [this.#play, this.#frame, this.#number, this.#pixels, this.#enlarge];
    this.#viewer.append(
      h("div", { class: "pq-row pq-muted" }, ...sources.map(({ label }) => h("span", {}, label))),
      h("div", { class: "pq-compare-window" }, this.#stage),
      h("div", { class: "pq-compare-controls" }, ...controls),
    );
    this.#show(distance?.worst_frame ?? 0);
  }

  #divider() {
    const label = "How much of stock's is shown";
    const divider = h("input", { type: "range", step: 0.5, value: 50, "aria-label": label });
    divider.addEventListener("input", () => this.#stage.style.setProperty("--pq-split", `${divider.value}%`));
    return divider;
  }

  /** Both pictures change at once, so that a difference is never one of time. Resolves to whether they did. */
  async #show(frame) {
    this.#wanted = frame;
    const images = this.#sources.map(({ label, urlOf }) => h("img", { src: urlOf(frame), alt: label }));
    const loaded = await Promise.allSettled(images.map((image) => image.decode()));
    if (this.#wanted !== frame) return false;
    this.#pictures.replaceChildren(...images);
    this.#frame.value = frame;
    setText(this.#number, `${frame + 1} of ${this.#count}`);
    return loaded.every(({ status }) => status === "fulfilled");
  }

  async #setPlaying(playing) {
    const turn = (this.#playing = playing ? Symbol() : null);
    setText(this.#play, playing ? "Pause" : "Play");
    while (turn && this.#playing === turn) {
      const due = new Promise((resume) => setTimeout(resume, 1000 / this.#rate));
      const shown = await this.#show((this.#wanted + 1) % this.#count);
      if (this.#playing === turn && !(shown && this.element.isConnected)) this.#setPlaying(false);
      await due;
    }
  }

  #setActualSize(isActual) {
    this.#pixels.ariaPressed = isActual;
    this.#stage.classList.toggle("pq-compare-actual", isActual);
  }

  #open() {
    this.#dialog.append(this.#viewer);
    this.#dialog.showModal();
    this.#pixels.hidden = false;
    setText(this.#enlarge, "Back");
  }

  #shrink() {
    this.#setActualSize(false);
    this.#pixels.hidden = true;
    setText(this.#enlarge, "Enlarge");
    this.element.prepend(this.#viewer);
    this.#enlarge.focus();
  }
}
