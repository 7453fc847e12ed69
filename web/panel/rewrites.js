import { filler, h } from "./dom.js";

const times = (ratio) => `${ratio.toFixed(ratio < 10 ? 2 : 0)}x`;

/** How the layers that are rewritten as int8 did in their check, and which of them take a slower route. */
export class Rewrites {
  element = h("section", { class: "pq-rewrites" });
  #fill = filler(this.element, content);

  update(model) {
    this.#fill(model.rewrites ?? null);
  }
}

function content(report) {
  if (!report) return [];
  const { kept, ratio, failed } = report;
  const total = kept + failed.length;
  const names = failed.flatMap((layer, index) => [
    index ? ", " : "",
    h(
      "span",
      { title: `${times(layer.ratio)} stock's error in int8. It runs on ${layer.kernel}.` },
      layer.name,
    ),
  ]);
  return [
    h(
      "p",
      {},
      `Matmuls: int8 in ${kept} of ${total} checked ${total === 1 ? "layer" : "layers"} `,
      kept ? h("span", { class: "pq-muted" }, `(up to ${times(ratio)} stock's error)`) : "",
    ),
    names.length
      ? h(
          "ul",
          { class: "pq-muted" },
          h(
            "li",
            {},
            "On a slower route: ",
            h("span", { class: "pq-layer" }, ...names),
            " (erred too much in int8)",
          ),
        )
      : "",
  ];
}
