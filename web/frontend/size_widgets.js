const NODES = ["SetVRAMWatermark", "SetCLIPWatermark"];
const ARROW_GIB = 0.25;
const AUTOMATIC = -1;

/** The frontend ties the arrows' step to the decimals that may be typed. This parts them. */
export function tuneSizeWidgets(node) {
  if (!NODES.includes(node.comfyClass)) return;
  for (const widget of node.widgets.filter(({ name }) => name.endsWith("_gb"))) {
    widget.options.step2 = ARROW_GIB;
    const { callback } = widget;
    widget.callback = function (value, ...rest) {
      return callback.call(this, skipGap(value), ...rest);
    };
  }
}

/** Nothing lies between automatic and 0. Only the step down from 0 itself leads to automatic. */
function skipGap(value) {
  if (value <= AUTOMATIC || value >= 0) return value;
  return value === -ARROW_GIB ? AUTOMATIC : 0;
}
