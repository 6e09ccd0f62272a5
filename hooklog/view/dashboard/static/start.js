// Puts the page into its document, in the theme of the `host` around it or else the system's.

import { App } from "./app.js";

export function start(host) {
  document.documentElement.lang = "en";
  const app = new App(applyTheme(host));
  document.body.append(app.element);
  const follow = () => {
    app.theme = applyTheme(host);
    app.draw();
  };
  if (host) new MutationObserver(follow).observe(host, { attributeFilter: ["class"] });
  else matchMedia("(prefers-color-scheme: dark)").addEventListener("change", follow);
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === app.toolbar.filter) return;
    event.preventDefault();
    app.toolbar.filter.focus();
  });
  return app;
}

function applyTheme(host) {
  const isDark = host?.classList.contains("dark-mode") ?? matchMedia("(prefers-color-scheme: dark)").matches;
  const root = document.documentElement;
  root.dataset.theme = isDark ? "dark" : "light";
  return { name: root.dataset.theme, page: getComputedStyle(root).getPropertyValue("--page").trim() };
}
