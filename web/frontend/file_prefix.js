/** The frontend fills in %date:yyyy% and %Node.widget% only for the savers on a list of its own. */
export function fillInPrefix(node, app) {
  if (node.comfyClass !== "SaveQuantizedModel") return;
  const widget = node.widgets.find(({ name }) => name === "filename_prefix");
  // It is no public function. Without it, the server still fills in the dates.
  widget.serializeValue = () =>
    window.comfyAPI?.utils?.applyTextReplacements?.(app, widget.value) ?? widget.value;
}
