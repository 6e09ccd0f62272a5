"""The Layers tab in TensorBoard: a small JSON server here, and the page in static/."""
