"""The entry point. TensorBoard does not start if importing it fails, so the rest is imported later."""

import logging
from typing import Any

from tensorboard.plugins.base_plugin import TBLoader


class LayersLoader(TBLoader):  # type: ignore[misc]
    """TensorBoard's entry point for the Layers tab. If the tab fails to load, TensorBoard starts without it."""

    def load(self, context: Any) -> Any:
        try:
            from hooklog.view.dashboard.plugin import LayersPlugin

            return LayersPlugin(context)
        except Exception:
            logging.getLogger("hooklog").exception("The Layers tab failed to load, and is left out.")
            return None
