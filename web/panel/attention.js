import { filler, h } from "./dom.js";

const percent = (share) => `${(100 * share).toFixed(share < 1 ? 1 : 0)}%`;
const isSparse = ({ density }) => typeof density === "number";

/** The kernel of each layer's attention, its measured error and density, and why any layer stayed exact. */
export class Attention {
  element = h("section", { class: "pq-attention" });
  #fill;

  /** `takeInt8` sets the switch's attention to int8. */
  constructor(takeInt8) {
    this.#fill = filler(this.element, ([groups, offers]) => content(groups, offers && takeInt8));
  }

  /** With the switch's state, advice comes with a button if following it is a matter of the switch. */
  update(model, state) {
    const hasLoaded = state?.take_over && state.loaders?.length > 0 && !state.has_own_loaders;
    this.#fill([model.attention ?? [], Boolean(hasLoaded) && state.attention !== "int8"]);
  }
}

function content(groups, takeInt8) {
  if (!groups.length) return [];
  const [{ count, kernel, reason, advice, why_dense }] = groups;
  const lines =
    count === null
      ? [h("p", {}, `Attention: ${kernel} `, h("span", { class: "pq-muted" }, `(${reason})`))]
      : byKernels(groups);
  if (why_dense) lines.push(h("p", {}, `No layer is sparse: ${why_dense}.`));
  if (advice) lines.push(h("p", {}, advice));
  if (advice && takeInt8) {
    const title = "Sets the switch. The model loads again with the next prompt.";
    lines.push(h("button", { type: "button", title }, "Set attention to int8"));
    lines.at(-1).addEventListener("click", takeInt8);
  }
  return lines;
}

/** A layer that is sparse in the later steps is listed for the earlier ones too. */
function byKernels(groups) {
  const layers = (kind, own) => {
    const count = own.reduce((sum, group) => sum + group.count, 0);
    return count && `${kind} in ${count} ${count === 1 ? "layer" : "layers"}`;
  };
  const rank = (group) => (isSparse(group) ? 0 : group.reason ? 2 : 1);
  const counts = ["sparse", "int8"].map((kind, place) =>
    layers(
      kind,
      groups.filter((group) => rank(group) === place),
    ),
  );
  const kinds = new Map();
  for (const group of [...groups].sort((a, b) => rank(a) - rank(b))) {
    const key = `${group.kernel} ${group.reason}`;
    kinds.set(key, [...(kinds.get(key) ?? []), group]);
  }
  return [
    h("p", {}, `Attention: ${counts.filter(Boolean).join(", ") || "no layer in int8"}`),
    h("ul", { class: "pq-muted" }, ...[...kinds.values()].map(row)),
  ];
}

/** Of groups with one kernel and one reason. Pointing at a name shows each of its layers' figures. */
function row(groups) {
  const [{ kernel, reason }] = groups;
  const measured = groups.filter(({ error }) => error !== null);
  const worst = (field) => percent(Math.max(...measured.map((group) => group[field])));
  const upTo = measured.length > 1 || measured[0]?.count > 1 ? "up to " : "";
  const density = isSparse(groups[0]) ? `density ${upTo}${worst("density")}, ` : "";
  const errors =
    measured.length &&
    `${density}error ${upTo}${worst("error")}, worst head ${worst("head_error")}, worst row ${worst("row_error")}`;
  const names = groups.flatMap((group, index) => [
    index ? ", " : "",
    h("span", { title: figures(group) }, group.names),
  ]);
  const remarks = [reason, errors].filter(Boolean).join(": ");
  return h("li", {}, `${kernel}: `, h("span", { class: "pq-layer" }, ...names), remarks && ` (${remarks})`);
}

function figures(group) {
  const line = ([name, error]) =>
    isSparse(group)
      ? `${name}: density ${percent(group.layer_densities[name])}, error ${percent(error)}`
      : `${name}: ${percent(error)}`;
  return Object.entries(group.layer_errors).map(line).join("\n");
}
