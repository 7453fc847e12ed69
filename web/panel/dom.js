/** Makes an element. Strings among the children become text, never markup. */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Writes only on a change, so that polling neither clears a selection nor repeats an announcement. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Returns a function that refills `element` from a value, and does nothing while the value is the same. */
export function filler(element, childrenOf) {
  let shown;
  return (value) => {
    const key = JSON.stringify(value);
    if (key === shown) return;
    shown = key;
    element.replaceChildren(...childrenOf(value));
  };
}

/** One view per item, kept between updates so that focus, hover and open sections survive a poll. */
export class ViewList {
  #views = new Map();
  #keyOf;
  #makeView;

  constructor(keyOf, makeView) {
    this.#keyOf = keyOf;
    this.#makeView = makeView;
    this.element = h("div", { class: "pq-list" });
  }

  update(items, ...context) {
    const kept = new Map();
    for (const item of items) {
      const key = this.#keyOf(item);
      const view = this.#views.get(key) ?? this.#makeView();
      view.update(item, ...context);
      kept.set(key, view);
    }
    for (const [key, view] of this.#views) if (!kept.has(key)) view.element.remove();
    [...kept.values()].forEach(({ element }, index) => {
      const present = this.element.children[index] ?? null;
      if (present !== element) this.element.insertBefore(element, present);
    });
    this.#views = kept;
  }
}
