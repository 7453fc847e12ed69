/**
 * What each node last gave, for each tab of workflows.
 *
 * The frontend's own calls to a node cannot be relied on. Some releases make them on the tab that is open,
 * whichever queued the prompt. Others drop those that arrive before the answer to the request that queued it.
 */
export class Results {
  #app;
  #onShow;
  /** For each tab, a map from a node's id to its `output` or `error`, and whether that `isCurrent`. */
  #byTab = new WeakMap();
  #tabOfPrompt = new Map();
  /** The requests to queue a prompt that have no answer yet. */
  #requests = Promise.resolve();

  /** `onShow` gets the results of the open tab, whenever they or the tab may have changed. */
  constructor(app, api, onShow) {
    this.#app = app;
    this.#onShow = onShow;
    this.#watchQueueing(api);
    const listen = (event, handle) =>
      api.addEventListener(event, async ({ detail }) => {
        await this.#requests;
        // A prompt from before the page was loaded has no known tab.
        handle(this.#tabOfPrompt.get(detail.prompt_id) ?? this.#openTab, detail);
        this.show();
      });
    listen("execution_start", (tab) => this.#outdate(tab));
    listen("executed", (tab, { display_node, node, output }) =>
      this.#note(tab, display_node ?? node, { output }),
    );
    listen("execution_error", (tab, error) => this.#note(tab, error.node_id, { error }));
    for (const end of ["execution_success", "execution_error", "execution_interrupted"]) {
      listen(end, (_, { prompt_id }) => this.#tabOfPrompt.delete(prompt_id));
    }
    app.extensionManager.workflow.$onAction(({ name, after }) => {
      if (name === "openWorkflow") after(() => setTimeout(() => this.show()));
    });
  }

  show() {
    // Nothing tells whether the latest prompt gave the outputs that the frontend has kept.
    const kept = Object.entries(this.#app.nodeOutputs).map(([id, output]) => ({ id, output }));
    this.#onShow([...kept, ...this.#resultsOf(this.#openTab).values()]);
  }

  get #openTab() {
    return this.#app.extensionManager.workflow.activeWorkflow ?? this;
  }

  /** No event says which tab a prompt came from. */
  #watchQueueing(api) {
    const { queuePrompt } = api;
    api.queuePrompt = (...parts) => {
      const [tab, request] = [this.#openTab, queuePrompt.apply(api, parts)];
      // The prompt may be refused, fail or be stopped before it reaches a node.
      this.#outdate(tab);
      this.show();
      const noted = request.then(({ prompt_id }) => this.#tabOfPrompt.set(prompt_id, tab));
      this.#requests = Promise.allSettled([this.#requests, noted]).then(() => {});
      return request;
    };
  }

  #note(tab, node, result) {
    const id = String(node);
    this.#resultsOf(tab).set(id, { id, ...result, isCurrent: true });
    // The frontend may have filed it under the open tab. An empty result hides that.
    const open = this.#resultsOf(this.#openTab);
    if (!open.has(id)) open.set(id, { id });
  }

  #outdate(tab) {
    for (const result of this.#resultsOf(tab).values()) result.isCurrent = false;
  }

  #resultsOf(tab) {
    if (!this.#byTab.has(tab)) this.#byTab.set(tab, new Map());
    return this.#byTab.get(tab);
  }
}
