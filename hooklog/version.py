VERSION = "0.1.0"
STATE_VERSION = 1
"""Of what `Watcher.state_dict` returns."""
