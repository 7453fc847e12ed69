const SCHEMA = 1;
const TIMEOUT_MS = 10_000;

/** The server answered, and the message says what was wrong. */
export class Refusal extends Error {}

/** The pack's HTTP routes. */
export class Client {
  #fetch;

  constructor(fetchApi) {
    this.#fetch = fetchApi;
  }

  async stats() {
    const snapshot = await this.#request("GET", "stats");
    if (snapshot.schema !== SCHEMA) throw new Refusal("PagedQuant was updated. Reload this page.");
    return snapshot;
  }

  async layers(id) {
    return (await this.#request("GET", `layers/${id}`)).layers;
  }

  /** Resolves to "done", or to "queued" while the server waits for a safe point. */
  async command(action, id) {
    return (await this.#request("POST", `${action}/${id}`)).status;
  }

  async #request(method, path) {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    const response = await this.#fetch(`/paged_quant/${path}`, { method, signal });
    if (response.ok) return response.json();
    const body = await response.json().catch(() => null);
    throw new Refusal(body?.error ?? `The server answered ${response.status}. ComfyUI's log may say why.`);
  }
}
