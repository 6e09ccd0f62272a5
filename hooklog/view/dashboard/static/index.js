// The entry point: fits the page into TensorBoard, and keeps it fresh.

import { App } from "./app.js";
import { html } from "./dom.js";

const REFRESH_MILLISECONDS = 5000;

export async function render() {
  const stylesheet = html("link", { rel: "stylesheet", href: new URL("style.css", import.meta.url) });
  await new Promise((resolve) => {
    stylesheet.onload = stylesheet.onerror = resolve;
    document.head.append(stylesheet);
  });
  document.documentElement.lang = "en";

  const host = window.frameElement?.ownerDocument.body;
  const app = new App(applyTheme(host));
  document.body.append(app.element);
  if (host) {
    new MutationObserver(() => {
      app.theme = applyTheme(host);
      app.draw();
    }).observe(host, { attributeFilter: ["class"] });
    // TensorBoard's reload button calls this on the element that shows a tab.
    window.frameElement.reload = () => app.load();
  }
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === app.toolbar.filter) return;
    event.preventDefault();
    app.toolbar.filter.focus();
  });
  keepFresh(app);
}

function applyTheme(host) {
  const isDark = host?.classList.contains("dark-mode") ?? matchMedia("(prefers-color-scheme: dark)").matches;
  const root = document.documentElement;
  root.dataset.theme = isDark ? "dark" : "light";
  return { name: root.dataset.theme, page: getComputedStyle(root).getPropertyValue("--page").trim() };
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
