import { problemOf } from "../panel/client.js";
import { choiceText, OPTIONS, TAKE_OVER } from "../panel/switch_view.js";

const idOf = (name) => `PagedQuant.${name}`;

/** The switch in ComfyUI's settings. The server owns it, and the settings only mirror it and pass changes on. */
export class SwitchSettings {
  #app;
  #client;
  #onServer = null;

  constructor(app, client) {
    this.#app = app;
    this.#client = client;
    const options = Object.entries(OPTIONS).map(([name, { values, tooltip }]) => {
      const options = Object.keys(values).map((value) => ({ value, text: choiceText(name, value) }));
      return this.#define(name, { name, tooltip, type: "combo", options, defaultValue: options[0].value });
    });
    const { label, tooltip } = TAKE_OVER;
    // The dialog lists them last to first.
    this.definitions = [
      ...options.reverse(),
      this.#define("take_over", { name: label, tooltip, type: "boolean", defaultValue: false }),
    ];
  }

  async refresh() {
    try {
      this.mirror(await this.#client.switch());
    } catch {
      // The next connection asks again.
    }
  }

  mirror(settings) {
    this.#onServer = settings;
    for (const [name, value] of Object.entries(settings)) {
      this.#app.extensionManager.setting.set(idOf(name), value);
    }
  }

  #define(name, definition) {
    const onChange = (value) => this.#send(name, value);
    return { id: idOf(name), category: ["PagedQuant", "Stock loaders", name], onChange, ...definition };
  }

  async #send(name, value) {
    // The frontend also reports the value that it remembers, while the page loads.
    if (this.#onServer === null || this.#onServer[name] === value) return;
    const before = this.#onServer;
    this.#onServer = { ...before, [name]: value };
    try {
      await this.#client.setSwitch({ [name]: value });
    } catch (error) {
      const summary = "PagedQuant's setting did not change";
      this.#app.extensionManager.toast.add({ severity: "error", summary, detail: problemOf(error) });
      this.mirror(before);
    }
  }
}
