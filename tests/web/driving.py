"""Short ways to work the real frontend."""

import json

from paged_quant.tests.web.examples import nodes_of

PROMPT = "async () => JSON.stringify((await app.graphToPrompt()).output)"
SAVED = "() => JSON.stringify(app.graph.serialize())"
# Releases of the frontend mark it in one way or the other.
PANEL_TAB = ".paged-quant-tab-button, [data-testid=paged-quant-tab-button]"
SET_WIDGETS = """([type, values]) => {
    for (const widget of app.graph.findNodesByType(type)[0].widgets) {
        if (widget.name in values) widget.value = values[widget.name];
    }
}"""


def set_setting(page, name, value):
    page.evaluate("([name, value]) => app.extensionManager.setting.set(name, value)", [name, value])


def load(page, workflow, files=None):
    for node in nodes_of(workflow) if files else ():
        node["widgets_values"] = [files.get(value, value) for value in node.get("widgets_values") or ()]
        node.pop("widgets_values_named", None)  # Newer frontends would prefer these.
    page.evaluate("workflow => app.loadGraphData(workflow).then(() => null)", workflow)


def add_alone(page, node_type):
    """A new workflow with one node, which the page's scripts know as `node`."""
    load(page, {"nodes": [], "links": [], "version": 0.4, "last_node_id": 0, "last_link_id": 0})
    page.evaluate(
        """type => {
            Object.assign(app.canvas.ds, { scale: 1, offset: [0, 0] });
            window.node = LiteGraph.createNode(type);
            node.pos = [500, 200];
            app.graph.add(node);
            app.canvas.setDirty(true, true);
        }""",
        node_type,
    )


def run(page):
    page.get_by_test_id("queue-button").click()


def exported(page):
    prompt = json.loads(page.evaluate(PROMPT))
    for node in prompt.values():
        del node["_meta"]
    return prompt


def close_toasts(page):
    page.evaluate("(app.extensionManager.toast.removeAll ?? app.extensionManager.toast.dismissAll)()")
