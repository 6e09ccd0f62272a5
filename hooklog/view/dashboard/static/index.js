// The entry point: fits the page into TensorBoard, and keeps it fresh.

import { html } from "./dom.js";
import { start } from "./start.js";

const REFRESH_MILLISECONDS = 5000;

export async function render() {
  const stylesheet = html("link", { rel: "stylesheet", href: new URL("style.css", import.meta.url) });
  await new Promise((resolve) => {
    stylesheet.onload = stylesheet.onerror = resolve;
    document.head.append(stylesheet);
  });
  const app = start(window.frameElement?.ownerDocument.body);
  // TensorBoard's reload button calls this on the element that shows a tab.
  if (window.frameElement) window.frameElement.reload = () => app.load();
  keepFresh(app);
}

async function keepFresh(app) {
  for (let isFirst = true; ; isFirst = false) {
    const started = performance.now();
    const isSeen = !document.hidden && app.element.clientHeight > 0;
    const isIdle = app.element.getAttribute("aria-busy") !== "true";
    if (isFirst || (app.live && isSeen && isIdle)) await app.load();
    // TensorBoard often shares a machine with the training, so a large run is refreshed less often.
    const pause = Math.max(REFRESH_MILLISECONDS, 5 * (performance.now() - started));
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
}
