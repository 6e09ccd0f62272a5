// Keeps the view in the page's address, so that a reload, a link and Back all lead to it.
// The address is TensorBoard's. It keeps keys that it does not know after the `#`, and drops those after a `?`.

import { IS_FILE } from "./api.js";

const KEY = "layers.";
// Of a repeated key TensorBoard keeps only the last, so a list is one value. No path of a block has two dots in a row.
const SEPARATOR = "..";

// A click on the loss selects a step alone, and asks for the changes at it.
export const NO_SELECTION = { name: "", step: null, panel: 0, changes: false, finding: "" };

const DEFAULTS = {
  ...{ run: "", other: "", metric: "", scale: "", curve: "", filter: "", folded: [] },
  ...{
    relative: false,
    difference: false,
    tall: false,
    clip: false,
    low: null,
    high: null,
    from: null,
    to: null,
  },
  ...NO_SELECTION,
};

const host = (!IS_FILE && window.frameElement?.ownerDocument.defaultView) || window;
const parts = () => host.location.hash.slice(1).split("&").filter(Boolean);

export function readAddress() {
  const given = new URLSearchParams(parts().join("&"));
  const parse = (key, fallback) => {
    const text = given.get(KEY + key);
    if (Array.isArray(fallback)) return given.getAll(KEY + key).flatMap((list) => list.split(SEPARATOR));
    if (text === null || typeof fallback === "string") return text ?? fallback;
    if (typeof fallback === "boolean") return text === "true";
    return text !== "" && Number.isFinite(Number(text)) ? Number(text) : fallback;
  };
  const choices = Object.fromEntries(
    Object.entries(DEFAULTS).map(([key, value]) => [key, parse(key, value)]),
  );
  return { ...choices, step: choices.step === null ? null : Math.round(choices.step) };
}

/** `isNew` makes an entry that Back returns from. */
export function writeAddress(choices, isNew) {
  const textOf = (value) => (Array.isArray(value) ? value.join(SEPARATOR) : value);
  const own = Object.entries(DEFAULTS)
    .filter(([key, fallback]) => textOf(choices[key]) !== textOf(fallback))
    .map(([key]) => `${KEY}${key}=${encodeURIComponent(textOf(choices[key]))}`);
  const hash = `#${[...parts().filter((part) => !part.startsWith(KEY)), ...own].join("&")}`;
  if (hash === host.location.hash) return;
  const { pathname, search } = host.location;
  try {
    host.history[isNew ? "pushState" : "replaceState"](host.history.state, "", pathname + search + hash);
  } catch {
    // A browser refuses more than about a hundred changes in ten seconds, which a held key can reach.
    // A notebook's frame refuses all.
  }
}

export function onAddressChange(listener) {
  host.addEventListener("popstate", listener);
  window.addEventListener("pagehide", () => host.removeEventListener("popstate", listener));
}
