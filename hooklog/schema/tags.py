"""How a tag is spelt. Stored runs depend on it. What stands before the slash is a row of `metrics`, or one of these."""

# Scalars of the whole model.
OVERVIEW = "overview"

# Text: `hooklog/format` and so on. See `hooklog.schema.documents` for what each holds.
TEXT = "hooklog"
FORMAT = "format"
LAYERS = "layers"
SETTINGS = "settings"
OPTIMIZERS = "optimizers"
SOURCE = "source"
START = "start"
BATCH = "batch"
METRICS = "metrics"
FINDING = "finding"
BAD_STEP = "bad_step"


def tag(metric: str, name: str, prefix: str = "", label: str = "") -> str:
    """`prefix` is a watcher's, with its dot; `label` is a capture's."""
    return f"{label}_{metric}/{prefix}{name}" if label else f"{metric}/{prefix}{name}"


def bad_step_tag(step: int, rank: int, prefix: str = "") -> str:
    return tag(TEXT, f"{BAD_STEP}.{step}.{rank}", prefix)


def finding_tag(kind: str, layer: str, prefix: str = "") -> str:
    """Each finding has a tag of its own, because TensorBoard thins the points of a shared one."""
    return tag(TEXT, f"{FINDING}.{kind}.{layer.removeprefix(prefix)}", prefix)
