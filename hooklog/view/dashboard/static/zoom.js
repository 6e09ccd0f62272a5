// Dragging across a panel chooses a range of steps.

import { html, px } from "./dom.js";
import { clamp } from "./numbers.js";

// Less than this is a click with an unsteady hand.
const LEAST_DRAG = 8;

/** `onRange` gets the two ends, in pixels from the element's left edge. */
export function zoomByDragging(element, onRange) {
  element.addEventListener("mousedown", (start) => {
    if (start.button !== 0) return;
    const box = element.getBoundingClientRect();
    const brush = html("div", { class: "brush" });
    const ends = ({ clientX }) =>
      [start.clientX, clientX].map((x) => clamp(x - box.left, 0, box.width)).sort((a, b) => a - b);
    const dragging = new AbortController();
    const listen = (type, listener) => window.addEventListener(type, listener, { signal: dragging.signal });
    listen("mousemove", (event) => {
      const [left, right] = ends(event);
      if (right - left < LEAST_DRAG) return brush.remove();
      Object.assign(brush.style, { left: px(left), width: px(right - left) });
      element.append(brush);
    });
    listen("mouseup", (event) => {
      dragging.abort();
      brush.remove();
      const [left, right] = ends(event);
      if (right - left < LEAST_DRAG) return;
      // The click that ends a drag must select nothing.
      const swallow = (click) => click.stopPropagation();
      window.addEventListener("click", swallow, true);
      setTimeout(() => window.removeEventListener("click", swallow, true));
      onRange(left, right);
    });
  });
}
