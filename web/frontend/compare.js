import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { CompareClient } from "../panel/compare_client.js";
import { compareView } from "../panel/compare_view.js";
import { h } from "../panel/dom.js";

/** Unlike Run, this does not advance the seeds. */
async function openWorkflow() {
  const { output: prompt, workflow } = await app.graphToPrompt();
  const name = app.extensionManager.workflow.activeWorkflow?.filename;
  return { name, prompt, extra_data: { extra_pnginfo: { workflow } } };
}

/** What Run sends along for Comfy's paid nodes. Extensions have no way to it but the frontend's stores. */
async function account() {
  const stores = document.querySelector("#vue-app")?.__vue_app__?.config.globalProperties.$pinia?._s;
  return {
    auth_token_comfy_org: await stores?.get("auth")?.getAuthToken?.(),
    api_key_comfy_org: stores?.get("apiKeyAuth")?.getApiKey?.() ?? undefined,
  };
}

app.registerExtension({
  name: "paged_quant.compare",

  init() {
    const href = new URL("../panel/compare.css", import.meta.url);
    document.head.append(h("link", { rel: "stylesheet", href }));
  },

  setup() {
    const client = new CompareClient(
      (path, options) => api.fetchApi(path, options),
      (path) => api.apiURL(path),
    );
    compareView.connect({ client, openWorkflow, account });
  },
});
