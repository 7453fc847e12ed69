import { problemOf } from "../panel/client.js";

const LABELS = { paged: "Swap Loaders to PagedQuant", stock: "Swap Loaders to Stock" };
const TOAST_MS = 6000;

/** The commands that open a copy of the workflow with its loaders swapped. */
export function swapCommands(app, client) {
  let running = null;
  return Object.entries(LABELS).map(([to, label]) => ({
    id: `PagedQuant.SwapTo.${to}`,
    label,
    icon: "pi pi-arrow-right-arrow-left",
    function: () => (running ??= swap(app, client, to).finally(() => (running = null))),
  }));
}

async function swap(app, client, to) {
  const { toast, workflow: tabs } = app.extensionManager;
  const original = tabs.activeWorkflow;
  let swapped;
  try {
    swapped = await client.swapLoaders(app.graph.serialize(), to);
  } catch (error) {
    toast.add({ severity: "error", summary: "No loader was swapped", detail: problemOf(error) });
    return;
  }
  const { workflow, count, notes } = swapped;
  let summary = notes.length ? "No loader could be swapped" : "This workflow has no loader to swap";
  if (count) {
    await leaveSubgraph(app);
    // With the original's id, or a saved workflow's name, the copy would take that one's place.
    await app.loadGraphData(withNewId(workflow), true, true, unusedName(tabs, original, to));
    summary = `${count} ${count === 1 ? "loader" : "loaders"} swapped, in a new tab`;
  }
  // Notes stay until they are closed.
  const look = notes.length ? { severity: "warn" } : { severity: count ? "success" : "info", life: TOAST_MS };
  toast.add({ summary, detail: notes.join("\n"), ...look });
}

/**
 * Loading leaves it too, but then the frontend follows the emptied graph's id into the page's address. That
 * opens any other tab with no id, such as one that was read from API form.
 */
async function leaveSubgraph(app) {
  if (app.canvas.graph === app.graph) return;
  app.canvas.setGraph(app.graph);
  await new Promise((resume) => setTimeout(resume));
}

function unusedName(tabs, original, to) {
  const stem = `${original.filename.replace(/-(paged|stock)( \d+)?$/, "")}-${to}`;
  let name = stem;
  for (let number = 2; tabs.getWorkflowByPath(`workflows/${name}.json`); number++) name = `${stem} ${number}`;
  return name;
}

/** With no id at all, the frontend takes the copy for any open workflow that has none either. */
function withNewId(workflow) {
  // crypto.randomUUID is absent when ComfyUI is opened from another computer, over plain HTTP.
  const digit = () => Math.floor(Math.random() * 16).toString(16);
  const id = "xxxxxxxx-xxxx-4xxx-8xxx-xxxxxxxxxxxx".replace(/x/g, digit);
  // The inputs of a workflow that is an app are named after its id.
  return { ...JSON.parse(JSON.stringify(workflow).replaceAll(`"${workflow.id}:`, `"${id}:`)), id };
}
