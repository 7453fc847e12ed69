const SCHEMA = 1;
const TIMEOUT_MS = 10_000;
// Longer than the server lets it run.
const DOCTOR_TIMEOUT_MS = 330_000;

/** The server answered, and the message says what was wrong. */
export class Refusal extends Error {}

export function problemOf(error) {
  return error instanceof Refusal ? error.message : "ComfyUI did not answer.";
}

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

  /** Resolves to the layers, and the `layout` that they belong to. */
  layers(id) {
    return this.#request("GET", `layers/${id}`);
  }

  switch() {
    return this.#request("GET", "switch");
  }

  setSwitch(changes) {
    return this.#request("POST", "switch", changes);
  }

  swapLoaders(workflow, to) {
    return this.#request("POST", `workflow/${to}`, workflow);
  }

  /** Resolves to "done", or to "queued" while the server waits for a safe point. */
  async command(action, id) {
    return (await this.#request("POST", `${action}/${id}`)).status;
  }

  /** Resolves to the `report`, its `summary`, and whether its checks `passed`. */
  doctor() {
    return this.#request("POST", "doctor", undefined, DOCTOR_TIMEOUT_MS);
  }

  async #request(method, path, content, timeout = TIMEOUT_MS) {
    const signal = AbortSignal.timeout(timeout);
    const response = await this.#fetch(`/paged_quant/${path}`, {
      method,
      signal,
      body: JSON.stringify(content),
    });
    if (response.ok) return response.json();
    const body = await response.json().catch(() => null);
    throw new Refusal(body?.error ?? `The server answered ${response.status}. ComfyUI's log may say why.`);
  }
}
