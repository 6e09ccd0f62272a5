"""A run as one HTML file, which the Layers tab's own code draws."""
