"""The stored format: the table of metrics, tags and documents."""
