import { Refusal } from "./client.js";

const ROUTE = "/paged_quant/compare";
const PAYMENT_REQUIRED = 402;
// The server checks the whole workflow before it answers.
const TIMEOUT_MS = 60_000;

/** The workflow has nodes that may cost money, and the message names them. */
export class NeedsConsent extends Refusal {}

/** The routes of Compare with stock. Each request resolves to the comparison's state, or to null. */
export class CompareClient {
  #fetch;
  #urlOf;

  constructor(fetchApi, urlOf) {
    this.#fetch = fetchApi;
    this.#urlOf = urlOf;
  }

  state() {
    return this.#request(ROUTE, {});
  }

  start(request) {
    return this.#request(ROUTE, { method: "POST", body: JSON.stringify(request) });
  }

  /** `action` is try, cancel or discard. */
  act(id, action, request = {}) {
    return this.#request(`${ROUTE}/${id}/${action}`, { method: "POST", body: JSON.stringify(request) });
  }

  mediaUrl(id, side, result, frame) {
    return this.#urlOf(`${ROUTE}/${id}/${side}/${result}/${frame}`);
  }

  async #request(path, options) {
    const response = await this.#fetch(path, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (response.ok) return response.json();
    const { error } = await response.json().catch(() => ({}));
    const Problem = response.status === PAYMENT_REQUIRED ? NeedsConsent : Refusal;
    throw new Problem(
      error ?? `The comparison got the answer ${response.status}. ComfyUI's log may say why.`,
    );
  }
}
