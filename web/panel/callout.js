import { filler, h } from "./dom.js";

// The sign repeats what the colour says.
const SIGNS = { good: "✓", warning: "!", error: "×", neutral: "i" };
const TONES = { nothing: "good", unknown: "neutral" };

/** A sentence in a tinted box. Its opening clause, the verdict, is set in bold. */
export class Callout {
  element = h("div", { class: "pq-callout" });
  #fill = filler(this.element, ({ tone, text }) => {
    const split = text.indexOf(": ") + 1;
    return [
      h("i", { "aria-hidden": true }, SIGNS[tone]),
      h("p", {}, h("strong", {}, text.slice(0, split)), text.slice(split)),
    ];
  });

  show(tone, text) {
    this.element.dataset.tone = tone;
    this.#fill({ tone, text });
  }

  showAdvice({ limit, text }) {
    this.show(TONES[limit] ?? "warning", text);
  }
}
