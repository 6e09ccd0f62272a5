"""Where figures go: each destination is a `Sink`."""
