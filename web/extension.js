// The only file that knows ComfyUI's frontend. Everything under panel/ runs in any page.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { Client } from "./panel/client.js";
import { h } from "./panel/dom.js";
import { NodeMap } from "./panel/node_map.js";
import { NodeReport } from "./panel/node_report.js";
import { Panel } from "./panel/panel.js";

const client = new Client((path, options) => api.fetchApi(path, options));

const REPORT = { makeView: () => new NodeReport(), key: "text", width: 460, height: 120 };
// What is drawn on a node, from which key of its output, and the least room that it needs.
const ON_NODES = {
  VBARStats: { makeView: () => new NodeMap(client), key: "vbar_stats", width: 340, height: 190 },
  InspectCheckpoint: REPORT,
  SaveQuantizedModel: REPORT,
};
const views = new WeakMap();

function showOnNode(node, output) {
  const value = views.has(node) && output?.[ON_NODES[node.comfyClass].key]?.at(-1);
  if (value) views.get(node).update(value);
}

app.registerExtension({
  name: "paged_quant",

  init() {
    document.head.append(h("link", { rel: "stylesheet", href: new URL("panel/panel.css", import.meta.url) }));
  },

  setup() {
    const panel = new Panel(client);
    app.extensionManager.registerSidebarTab({
      id: "paged-quant",
      type: "custom",
      icon: "pi pi-microchip",
      title: "Pages",
      tooltip: "PagedQuant: what is in VRAM, and what limits the run",
      // The frontend calls this again whenever it redraws the sidebar.
      render(container) {
        if (panel.element.parentNode !== container) container.replaceChildren(panel.element);
      },
      destroy: () => panel.element.remove(),
    });
  },

  nodeCreated(node) {
    if (!Object.hasOwn(ON_NODES, node.comfyClass)) return;
    const { makeView, width, height } = ON_NODES[node.comfyClass];
    const view = makeView();
    views.set(node, view);
    const widget = node.addDOMWidget("result", "paged_quant_result", view.element, {
      serialize: false,
      getMinHeight: () => height,
    });
    // The option keeps the view out of the prompt, and this keeps it out of the saved workflow.
    widget.serialize = false;
    node.setSize([width, node.computeSize()[1]]);

    const { onExecuted } = node;
    node.onExecuted = function (output) {
      onExecuted?.call(this, output);
      showOnNode(this, output);
    };
  },

  // Outputs come back this way when the user returns to a workflow's tab.
  onNodeOutputsUpdated(outputs) {
    for (const [id, output] of Object.entries(outputs)) {
      showOnNode(app.graph.getNodeById(id), output);
    }
  },
});
