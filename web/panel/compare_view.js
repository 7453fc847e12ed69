import { problemOf } from "./client.js";
import { NeedsConsent } from "./compare_client.js";
import { button, outcomeOf } from "./compare_outcome.js";
import { filler, h, setText } from "./dom.js";
import { pollWhileVisible } from "./poller.js";

const INTRODUCTION =
  "Runs the open workflow both ways, at least twice each. It unloads your models, and skips the nodes that save.";

/** Starts a comparison, and shows the server's latest one. It is hidden in a page that has no workflow. */
class CompareView {
  #host;
  #state = null;
  #sending = false;
  #changedAt = -Infinity;
  #start = button("Compare with stock", () => this.#compare());
  #cancel = button("Cancel", () => this.#act("cancel"));
  #close = button("Close", () => this.#act("discard"));
  #note = h("p", { class: "pq-muted", "aria-live": "polite" }, INTRODUCTION);
  #bar = h("progress", { "aria-label": "The running node's progress", hidden: "" });
  #problem = h("p", { class: "pq-problem", role: "alert" });
  #consent = h("div", { class: "pq-compare-consent", role: "alert", hidden: "" });
  #outcome = h("section", { class: "pq-compare-outcome" });
  #fillOutcome = filler(this.#outcome, () => this.#outcomeContent());
  element = h(
    "section",
    { class: "pq-compare", hidden: "" },
    h("div", { class: "pq-row" }, this.#start, this.#cancel, this.#close),
    this.#note,
    this.#bar,
    this.#problem,
    this.#consent,
    this.#outcome,
  );

  /** `host` has a `client`, `openWorkflow()`, and `account()` for the nodes that cost money. */
  connect(host) {
    this.#host = host;
    this.element.hidden = false;
    this.#show(null);
    pollWhileVisible(this.element, () => this.#poll());
  }

  async #poll() {
    const askedAt = performance.now();
    try {
      const state = await this.#host.client.state();
      // An answer that was asked for before a click's would undo it.
      if (!this.#sending && askedAt > this.#changedAt) this.#show(state);
      return true;
    } catch {
      return false; // The panel says that the server is gone.
    }
  }

  async #compare() {
    let request;
    try {
      request = await this.#host.openWorkflow();
    } catch (error) {
      setText(this.#problem, `ComfyUI cannot make a prompt of this workflow: ${error.message}`);
      return;
    }
    await this.#send((body) => this.#host.client.start(body), request);
  }

  #act(action, request) {
    const { id } = this.#state;
    return this.#send((body) => this.#host.client.act(id, action, body), request);
  }

  async #send(post, request = {}) {
    if (this.#sending) return;
    let state = this.#state;
    this.#sending = this.#consent.hidden = true;
    setText(this.#problem, "");
    try {
      state = await post(request);
    } catch (error) {
      if (error instanceof NeedsConsent) this.#askConsent(error.message, post, request);
      else setText(this.#problem, problemOf(error));
    }
    this.#sending = false;
    this.#changedAt = performance.now();
    this.#show(state);
  }

  #askConsent(warning, post, request) {
    const run = button("Run them anyway", async () => {
      const extra_data = { ...request.extra_data, ...(await this.#host.account()) };
      await this.#send(post, { ...request, extra_data, allow_paid: true });
    });
    const stop = button("Do not run", () => (this.#consent.hidden = true));
    this.#consent.replaceChildren(h("p", {}, warning), h("div", { class: "pq-row" }, run, stop));
    this.#consent.hidden = false;
  }

  #show(state) {
    this.#state = state;
    const running = state?.status === "running";
    this.#start.disabled = running;
    this.#cancel.hidden = this.#bar.hidden = !running;
    this.#close.hidden = running || !state;
    setText(this.#note, noteOn(state));
    if (running && state.progress.max > 1)
      Object.assign(this.#bar, { max: state.progress.max, value: state.progress.value });
    else this.#bar.removeAttribute("value");
    this.#fillOutcome([state?.id, state?.sides.length]);
    for (const offer of this.#outcome.querySelectorAll(".pq-compare-offers button")) offer.disabled = running;
  }

  #outcomeContent() {
    const state = this.#state;
    if (!state?.sides.length) return [];
    const urlOf = (...place) => this.#host.client.mediaUrl(state.id, ...place);
    return outcomeOf(state, urlOf, (settings) => this.#act("try", { settings }));
  }
}

function noteOn(state) {
  if (!state) return INTRODUCTION;
  if (state.status === "cancelled") return "Cancelled.";
  if (state.status === "failed")
    return `The comparison failed (${state.problem}). ComfyUI's log has the details.`;
  if (state.status === "done") return state.name ? `Results for ${state.name}` : "Results";
  const { side, number, of, activity, node } = state.progress;
  return `${side}${of > 1 ? ` (${number} of ${of})` : ""}: ${activity}${node ? `, ${node}` : ""}`;
}

export const compareView = new CompareView();
