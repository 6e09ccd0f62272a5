// Builds elements. Strings only ever become text nodes, so a name can never turn into markup.

function fill(element, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (key === "style") Object.assign(element.style, value);
    else if (value === true) element.setAttribute(key, "");
    else if (value !== false && value != null) element.setAttribute(key, value);
  }
  return replace(element, children);
}

export function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * Replaces an element's children, leaving out those that a condition turned into false or null.
 * The keyboard's focus moves on to the new control that has the same `data-key`.
 */
export function replace(element, ...children) {
  const focused = document.activeElement;
  const key = focused?.dataset.key && element.contains(focused) && focused.dataset.key;
  element.replaceChildren(...children.flat(Infinity).filter((child) => child !== false && child != null));
  if (key) element.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
  return element;
}

/** Sets a select's [value, label, title] options. Unchanged ones stay, or a refresh would close an open menu. */
export function setOptions(select, options, value) {
  const current = [...select.options].map((option) => [option.value, option.textContent]);
  if (JSON.stringify(current) !== JSON.stringify(options.map((option) => option.slice(0, 2)))) {
    replace(
      select,
      options.map(([key, label, title]) => html("option", { value: key, title }, label)),
    );
  }
  if (select.value !== value) select.value = value;
}

export const metricOptions = (metrics) => metrics.map(({ name, title, meaning }) => [name, title, meaning]);

export const hint = (text) => html("p", { class: "hint" }, text);
export const note = (text, title) => html("span", { class: "note", title }, text);
export const heading = (title, aside) => html("h2", {}, title, note(aside));

/** A name that shrinks to fit. The number of its block and its end tell layers apart, so those are cut last. */
export function layerName(name, tag = "span") {
  const [, block, rest] = name.match(/^(.*?\.\d+\.(?=.))?(.*)$/s);
  const part = (kind, text) => text && html("span", { class: kind }, html("bdi", {}, text));
  return html(tag, { class: "name" }, part("block", block), part("rest", rest));
}

export const px = (length) => `${length}px`;
