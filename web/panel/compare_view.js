import { h, setText } from "./dom.js";

/** Runs the open workflow under stock and under the pack. It is hidden in a page that has no workflow. */
class CompareView {
  #start = h("button", { type: "button" }, "Compare with stock");
  #note = h("p", { class: "pq-muted", "aria-live": "polite" });
  element = h("section", { class: "pq-compare", hidden: "" }, this.#start, this.#note);

  /** `secondsOf(takeOver)` runs the open workflow from nothing loaded, and resolves to its time. */
  connect(secondsOf) {
    this.element.hidden = false;
    this.#start.addEventListener("click", async () => {
      this.#start.disabled = true;
      setText(this.#note, "Running the workflow twice.");
      try {
        const [ours, stock] = [await secondsOf(true), await secondsOf(false)];
        setText(this.#note, `Stock took ${stock.toFixed(1)} s, and PagedQuant ${ours.toFixed(1)} s.`);
      } catch (error) {
        setText(this.#note, error.message);
      }
      this.#start.disabled = false;
    });
  }
}

export const compareView = new CompareView();
