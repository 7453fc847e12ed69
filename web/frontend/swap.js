import { problemOf } from "../panel/client.js";

const LABELS = { paged: "Swap Loaders to PagedQuant", stock: "Swap Loaders to Stock" };
const TOAST_MS = 6000;

/** The commands that open a copy of the workflow with its loaders swapped. */
export function swapCommands(app, client) {
  return Object.entries(LABELS).map(([to, label]) => ({
    id: `PagedQuant.SwapTo.${to}`,
    label,
    icon: "pi pi-arrow-right-arrow-left",
    function: () => swap(app, client, to),
  }));
}

async function swap(app, client, to) {
  const { toast, workflow: tabs } = app.extensionManager;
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
    // With the original's id, or a saved workflow's name, the copy would take that one's place.
    delete workflow.id;
    await app.loadGraphData(workflow, true, true, unusedName(tabs, to));
    summary = `${count} ${count === 1 ? "loader" : "loaders"} swapped, in a new tab`;
  }
  // Notes stay until they are closed.
  const look = notes.length ? { severity: "warn" } : { severity: count ? "success" : "info", life: TOAST_MS };
  toast.add({ summary, detail: notes.join("\n"), ...look });
}

function unusedName(tabs, to) {
  const stem = `${tabs.activeWorkflow.filename.replace(/-(paged|stock)( \d+)?$/, "")}-${to}`;
  let name = stem;
  for (let number = 2; tabs.getWorkflowByPath(`workflows/${name}.json`); number++) name = `${stem} ${number}`;
  return name;
}
