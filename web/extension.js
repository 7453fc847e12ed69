// This file and those under frontend/ know ComfyUI's frontend. Everything under panel/ runs in any page.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addNodeView, restoreNodeViews, showErrorOnNode } from "./frontend/node_views.js";
import { SwitchSettings } from "./frontend/settings.js";
import { tuneSizeWidgets } from "./frontend/size_widgets.js";
import { swapCommands } from "./frontend/swap.js";
import { Client } from "./panel/client.js";
import { h } from "./panel/dom.js";
import { Panel } from "./panel/panel.js";

const client = new Client((path, options) => api.fetchApi(path, options));
const settings = new SwitchSettings(app, client);
const commands = swapCommands(app, client);

app.registerExtension({
  name: "paged_quant",
  settings: settings.definitions,
  commands,
  menuCommands: [{ path: ["Edit"], commands: commands.map(({ id }) => id) }],

  init() {
    document.head.append(h("link", { rel: "stylesheet", href: new URL("panel/panel.css", import.meta.url) }));
  },

  setup() {
    const panel = new Panel(client, commands);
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

    settings.refresh();
    api.addEventListener("reconnected", () => settings.refresh());
    api.addEventListener("paged_quant.switch", ({ detail }) => settings.mirror(detail));
    api.addEventListener("execution_error", ({ detail }) => showErrorOnNode(app.graph, detail));
  },

  nodeCreated(node) {
    addNodeView(node, client);
    tuneSizeWidgets(node);
  },

  // Outputs come back this way when the user returns to a workflow's tab.
  onNodeOutputsUpdated: (outputs) => restoreNodeViews(app.graph, outputs),
});
