import { filler, h } from "./dom.js";

/** Which of a model's transformer blocks run fused, what interrupts them, and why the others do not. */
export class Blocks {
  element = h("section", { class: "pq-blocks" });
  #fill = filler(this.element, content);

  update(model) {
    this.#fill(model.blocks ?? []);
  }
}

function content(groups) {
  if (!groups.length) return [];
  const count = (some) => some.reduce((sum, group) => sum + group.count, 0);
  const names = (some) => h("span", { class: "pq-layer" }, some.map((group) => group.names).join(", "));
  const fused = groups.filter((group) => group.fused);
  const others = groups.filter((group) => !group.fused);
  const total = count(groups);
  const rows = [...new Set(others.map(({ reason }) => reason))].map((reason) =>
    h("li", {}, "Not fused: ", names(others.filter((group) => group.reason === reason)), ` (${reason})`),
  );
  const cuts = [...new Set(fused.flatMap(({ breaks }) => breaks))].map((cause) =>
    h(
      "li",
      {},
      `Fused up to and after ${cause.replaceAll("`", "")}: `,
      names(fused.filter(({ breaks }) => breaks.includes(cause))),
    ),
  );
  return [
    h("p", {}, `${count(fused)} of ${total} ${total === 1 ? "block" : "blocks"} fused`),
    h(
      "ul",
      { class: "pq-muted" },
      fused.length ? h("li", {}, "Fused: ", names(fused)) : "",
      ...cuts,
      ...rows,
    ),
  ];
}
