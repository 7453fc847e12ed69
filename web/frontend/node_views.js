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
}

/** Of several results for one node, the last counts. */
export function showResults(graph, results) {
  const latest = new Map(results.map((result) => [findNode(graph, result.id), result]));
  for (const [node, { output, error, isCurrent }] of latest) {
    const view = views.get(node);
    if (!view) continue;
    const isItsError = view instanceof NodeReport && error?.node_type === node.comfyClass;
    const value = isItsError
      ? error.exception_message.trim()
      : output?.[ON_NODES[node.comfyClass].key]?.at(-1);
    if (value) view.update(value);
    if (!value || !isCurrent) view.age.outdate();
  }
}

/** Nodes 2.0 hands the wheel to the canvas, unless it is over something that has the keyboard's focus. */
export function scrollViewsUnderWheel() {
  const keepFromCanvas = (event) => {
    const view = event.target.closest?.(".pq-node .pq-scroll");
    const isZoom = event.ctrlKey || event.metaKey;
    if (view && view.scrollHeight > view.clientHeight && !isZoom) event.stopPropagation();
  };
  addEventListener("wheel", keepFromCanvas, { capture: true, passive: true });
}

/** Before a node's own id stand the ids of the subgraph nodes that lead to it, or that of its subgraph. */
function findNode(root, id) {
  const path = String(id).split(":");
  const own = path.pop();
  const graph = path.reduce((at, part) => root.subgraphs?.get(part) ?? at?.getNodeById(part)?.subgraph, root);
  return graph?.getNodeById(own);
}
