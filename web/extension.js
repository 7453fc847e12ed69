// The only file that knows ComfyUI's frontend. Everything under panel/ runs in any page.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { Client } from "./panel/client.js";
import { h } from "./panel/dom.js";
import { NodeMap } from "./panel/node_map.js";
import { Panel } from "./panel/panel.js";

const NODE_WIDTH = 340;
const NODE_MAP_HEIGHT = 190;

const client = new Client((path, options) => api.fetchApi(path, options));
const nodeMaps = new WeakMap();

function showOnNode(node, output) {
  const snapshot = output?.vbar_stats?.at(-1);
  if (snapshot) nodeMaps.get(node)?.update(snapshot);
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
      icon: "pi pi-th-large",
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
    if (node.comfyClass !== "VBARStats") return;
    const map = new NodeMap(client);
    nodeMaps.set(node, map);
    const widget = node.addDOMWidget("pages", "paged_quant_pages", map.element, {
      serialize: false,
      getMinHeight: () => NODE_MAP_HEIGHT,
    });
    // The option keeps the map out of the prompt, and this keeps it out of the saved workflow.
    widget.serialize = false;
    node.setSize([NODE_WIDTH, node.computeSize()[1]]);

    const { onExecuted } = node;
    node.onExecuted = function (output) {
      onExecuted?.call(this, output);
      showOnNode(this, output);
    };
  },

  // Outputs come back this way when the user returns to a workflow's tab.
  onNodeOutputsUpdated(outputs) {
    for (const [id, output] of Object.entries(outputs)) {
      if (output?.vbar_stats) showOnNode(app.graph.getNodeById(id), output);
    }
  },
});
