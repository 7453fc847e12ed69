// What is drawn on the nodes that have something to show.
import { NodeMap } from "../panel/node_map.js";
import { NodeReport } from "../panel/node_report.js";

const REPORT = { makeView: () => new NodeReport(), key: "text", width: 460, height: 120 };
// The view, the key of the node's output that it shows, and the least room that it needs.
const ON_NODES = {
  VBARStats: { makeView: (client) => new NodeMap(client), key: "vbar_stats", width: 340, height: 190 },
  InspectCheckpoint: REPORT,
  SaveQuantizedModel: REPORT,
};
const views = new WeakMap();

export function addNodeView(node, client) {
  if (!Object.hasOwn(ON_NODES, node.comfyClass)) return;
  const { makeView, width, height } = ON_NODES[node.comfyClass];
  const view = makeView(client);
  views.set(node, view);
  view.element.style.setProperty("--pq-least-height", `${height - 20}px`);
  const widget = node.addDOMWidget("result", "paged_quant_result", view.element, {
    serialize: false,
    getMinHeight: () => height,
  });
  // The option keeps the view out of the prompt, and this keeps it out of the saved workflow.
  widget.serialize = false;
  node.setSize([width, node.computeSize()[1]]);

  // A prompt may be refused, fail or be stopped before it reaches the node.
  const { onExecuted, onExecutionStart } = node;
  widget.beforeQueued = () => view.age.outdate();
  node.onExecutionStart = function () {
    onExecutionStart?.call(this);
    view.age.outdate();
  };
  node.onExecuted = function (output) {
    onExecuted?.call(this, output);
    const value = valueOf(this, output);
    if (value) view.update(value);
  };
}

export function restoreNodeViews(graph, outputs) {
  for (const [id, output] of Object.entries(outputs)) {
    const node = findNode(graph, id);
    const value = views.has(node) && valueOf(node, output);
    if (!value) continue;
    views.get(node).update(value);
    // Nothing tells whether the last prompt gave this output.
    views.get(node).age.outdate();
  }
}

export function showErrorOnNode(graph, { node_id, node_type, exception_message }) {
  const node = findNode(graph, node_id);
  const view = node?.comfyClass === node_type && views.get(node);
  if (view instanceof NodeReport) view.update(exception_message.trim());
}

function valueOf(node, output) {
  return output?.[ON_NODES[node.comfyClass].key]?.at(-1);
}

/** Before a node's own id stand the ids of the subgraph nodes that lead to it, or that of its subgraph. */
function findNode(root, id) {
  const path = String(id).split(":");
  const own = path.pop();
  const graph = path.reduce((at, part) => root.subgraphs?.get(part) ?? at?.getNodeById(part)?.subgraph, root);
  return graph?.getNodeById(own);
}
