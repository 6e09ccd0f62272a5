"""Which network of a run each layer belongs to, so that a GAN's gradient flows are drawn apart."""

import re
from collections import Counter

from hooklog.view.catalog import RunCatalog


def networks(catalog: RunCatalog) -> dict[str, str]:
    """The network of each layer and parameter: its watcher's prefix, or the child that an optimizer has to itself."""
    prefixes = {name: entry.prefix for table in (catalog.layers, catalog.parameters) for name, entry in table.items()}
    if len(set(prefixes.values())) != 1:
        return {name: prefix.rstrip("._-/") for name, prefix in prefixes.items()}

    def child(name: str) -> str:
        return name.removeprefix(prefixes[name]).partition(".")[0].partition(":")[0]

    # Optimizers are stored with only the number of their parameters.
    sizes: Counter[str] = Counter()
    for setting, value in catalog.settings.items():
        if (found := re.search(r"(optimizer\d*)(\.group\d+)?\.parameters$", setting)) and isinstance(value, int):
            sizes[found[1]] += value
    children = Counter(map(child, catalog.parameters))
    # A child that no optimizer holds, such as an EMA copy, may stand beside those that have their own.
    is_split = len(sizes) > 1 and Counter(sizes.values()) <= Counter(children.values())
    return {name: child(name) if is_split and child(name) in children else "" for name in prefixes}
