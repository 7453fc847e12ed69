import { filler, h } from "./dom.js";

const percent = (share) => `${(100 * share).toFixed(share < 1 ? 1 : 0)}%`;

/** The kernel of each layer's attention, its measured error in int8, and why any layer stayed exact. */
export class Attention {
  element = h("section", { class: "pq-attention" });
  #fill = filler(this.element, content);

  update(model) {
    this.#fill(model.attention ?? []);
  }
}

function content(groups) {
  if (!groups.length) return [];
  if (groups[0].count === null) {
    return [
      h(
        "p",
        {},
        `Attention: ${groups[0].kernel} `,
        h("span", { class: "pq-muted" }, `(${groups[0].reason})`),
      ),
      ...(groups[0].advice ? [h("p", {}, groups[0].advice)] : []),
    ];
  }
  const count = groups.reduce((sum, group) => sum + (group.reason ? 0 : group.count), 0);
  const kinds = new Map();
  for (const group of [...groups].sort((a, b) => Boolean(a.reason) - Boolean(b.reason))) {
    const key = `${group.kernel} ${group.reason}`;
    kinds.set(key, [...(kinds.get(key) ?? []), group]);
  }
  return [
    h(
      "p",
      {},
      count
        ? `Attention: int8 in ${count} ${count === 1 ? "layer" : "layers"}`
        : "Attention: no layer in int8",
    ),
    h("ul", { class: "pq-muted" }, ...[...kinds.values()].map(row)),
  ];
}

/** Of groups with one kernel and one reason. Pointing at a name shows each of its layers' errors. */
function row(groups) {
  const [{ kernel, reason }] = groups;
  const measured = groups.filter(({ error }) => error !== null);
  const worst = (field) => percent(Math.max(...measured.map((group) => group[field])));
  const upTo = measured.length > 1 || measured[0]?.count > 1 ? "up to " : "";
  const errors =
    measured.length &&
    `error ${upTo}${worst("error")}, worst head ${worst("head_error")}, worst row ${worst("row_error")}`;
  const names = groups.flatMap((group, index) => {
    const lines = Object.entries(group.layer_errors).map(([name, error]) => `${name}: ${percent(error)}`);
    return [index ? ", " : "", h("span", { title: lines.join("\n") }, group.names)];
  });
  const remarks = [reason, errors].filter(Boolean).join(": ");
  return h("li", {}, `${kernel}: `, h("span", { class: "pq-layer" }, ...names), remarks && ` (${remarks})`);
}
