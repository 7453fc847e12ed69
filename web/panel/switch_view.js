import { filler, h } from "./dom.js";
import { Problem } from "./problem.js";

export const TAKE_OVER = {
  label: "Run stock loaders on PagedQuant",
  tooltip: "Applies to every prompt that this server gets. Workflows and pictures keep their stock nodes.",
};
/** What the switch gives to the loaders. Each value has what it means, and the first is the default. */
export const OPTIONS = {
  matmul: {
    values: {
      auto: "fast, near stock's error",
      exact: "most accurate, slower",
      fast: "float files in int8 too",
    },
    tooltip: "How weights are multiplied, in the loaders that the switch takes over. A change reloads them.",
  },
  attention: {
    values: {
      auto: "int8 where it errs little",
      exact: "never rounded, slower",
      int8: "int8, whatever its error",
      host: "ComfyUI's own choice",
      sparse: "faster clips, changes the picture",
    },
    tooltip: "How attention is computed, in the diffusion models that the switch takes over.",
  },
};

export function choiceText(name, value) {
  return `${value}: ${OPTIONS[name].values[value]}`;
}

/** The switch, its options, and the loaders that it had to leave alone. */
export class SwitchView {
  #client;
  #sending = 0;
  #changedAt = -Infinity;
  #settings;
  #toggle = h("input", { type: "checkbox", role: "switch" });
  #menus = Object.entries(OPTIONS).map(([name, { values }]) =>
    h(
      "select",
      { name },
      ...Object.keys(values).map((value) => h("option", { value }, choiceText(name, value))),
    ),
  );
  #options = h(
    "div",
    { class: "pq-options" },
    ...this.#menus.map((menu) =>
      h("label", { class: "pq-row pq-muted", title: OPTIONS[menu.name].tooltip }, menu.name, menu),
    ),
  );
  #problem = new Problem();
  #left = h("ul", { class: "pq-left" });
  #fillLeft = filler(this.#left, (rows) => rows.map(leftRow));
  element = h(
    "section",
    { class: "pq-switch" },
    h("label", { class: "pq-row", title: TAKE_OVER.tooltip }, h("strong", {}, TAKE_OVER.label), this.#toggle),
    this.#options,
    this.#problem.element,
    this.#left,
  );

  /** `onChange` hears of each state that is shown. */
  constructor(client, onChange) {
    this.#client = client;
    this.onChange = onChange;
    this.#toggle.addEventListener("change", () => this.send({ take_over: this.#toggle.checked }));
    for (const menu of this.#menus)
      menu.addEventListener("change", () => this.send({ [menu.name]: menu.value }));
  }

  /** An answer that was asked for before a change had arrived would flip the control back. */
  update(state, askedAt) {
    if (!this.#sending && askedAt > this.#changedAt) this.#show(state);
    this.#fillLeft(leftAlone(state));
  }

  async send(changes) {
    let settings = this.#settings;
    this.#sending++;
    try {
      settings = await this.#client.setSwitch(changes);
      this.#problem.clear();
    } catch (error) {
      this.#problem.show(error);
    }
    this.#sending--;
    this.#changedAt = performance.now();
    this.#show(settings);
  }

  #show(settings) {
    this.#settings = settings;
    this.#toggle.checked = settings.take_over;
    this.#options.hidden = !settings.take_over;
    for (const menu of this.#menus) if (menu.value !== settings[menu.name]) menu.value = settings[menu.name];
    this.onChange(settings);
  }
}

const NO_LOADERS = ["Nothing to take over", "the last prompt has no stock model, encoder or VAE loader"];
const OWN_LOADERS = [
  "The last prompt has PagedQuant's own loaders",
  "they follow their inputs, not these menus",
];

/** [what, why] */
function leftAlone({ loaders, declined, error, has_own_loaders }) {
  const left = (loaders ?? []).filter(({ reason }) => reason);
  return [
    error && ["The last prompt ran as it came", error],
    loaders?.length === 0 && !has_own_loaders && NO_LOADERS,
    loaders && has_own_loaders && OWN_LOADERS,
    ...left.map(({ node, loader, reason }) => [`${loader} (node ${node}) is not taken over`, reason]),
    ...declined.map(({ name, loader, reason }) => [`${name} is left to ${loader}`, reason]),
  ].filter(Boolean);
}

function leftRow([what, why]) {
  return h("li", {}, `${what}: `, h("span", { class: "pq-muted" }, `${why.replace(/\.$/, "")}.`));
}
