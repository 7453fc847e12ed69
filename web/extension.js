// This file and those under frontend/ know ComfyUI's frontend. Everything under panel/ runs in any page.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { fillInPrefix } from "./frontend/file_prefix.js";
import { addNodeView, scrollViewsUnderWheel, showResults } from "./frontend/node_views.js";
import { announceRefusal } from "./frontend/refusals.js";
import { Results } from "./frontend/results.js";
import { SwitchSettings } from "./frontend/settings.js";
import { tuneSizeWidgets } from "./frontend/size_widgets.js";
import { swapCommands } from "./frontend/swap.js";
import { Client } from "./panel/client.js";
import { h } from "./panel/dom.js";
import { Panel } from "./panel/panel.js";

const client = new Client((path, options) => api.fetchApi(path, options));
const settings = new SwitchSettings(app, client);
const commands = swapCommands(app, client);
let results;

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
    api.addEventListener("execution_error", ({ detail }) => announceRefusal(app, detail));
    results = new Results(app, api, (found) => showResults(app.graph, found));
    scrollViewsUnderWheel();
  },

  nodeCreated(node) {
    addNodeView(node, client);
    tuneSizeWidgets(node);
    fillInPrefix(node, app);
  },

  // Outputs come this way when the user opens a workflow from the history.
  onNodeOutputsUpdated: () => results?.show(),
});
