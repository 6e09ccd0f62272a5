"""Every tag that hooklog writes. Stored runs depend on these spellings."""

# Histograms of a layer or tap.
ACTIVATIONS = "activations"
INPUTS = "inputs"
GRAD_OUTPUTS = "grad_outputs"

# Histograms of a parameter.
GRADS = "grads"
WEIGHTS = "weights"

# Scalars of a layer or tap.
ACTIVATION_MEAN = "activation_mean"
ACTIVATION_STD = "activation_std"
ACTIVATION_MIN = "activation_min"
ACTIVATION_MAX = "activation_max"
ACTIVATION_ZEROS = "activation_zeros"
ACTIVATION_NONFINITE = "activation_nonfinite"
DEAD_UNITS = "dead_units"
GRAD_OUTPUT_NORM = "grad_output_norm"
GRAD_INPUT_NORM = "grad_input_norm"
FLIGHT_ACTIVATION_NORM = "flight_activation_norm"
FLIGHT_GRAD_OUTPUT_NORM = "flight_grad_output_norm"

# Scalars of a parameter.
GRAD_NORM = "grad_norm"
WEIGHT_NORM = "weight_norm"
UPDATE_RATIO = "update_ratio"

LAYER_SCALARS = (
    ACTIVATION_STD,
    ACTIVATION_MEAN,
    ACTIVATION_MIN,
    ACTIVATION_MAX,
    ACTIVATION_ZEROS,
    ACTIVATION_NONFINITE,
    DEAD_UNITS,
    GRAD_OUTPUT_NORM,
    GRAD_INPUT_NORM,
    FLIGHT_ACTIVATION_NORM,
    FLIGHT_GRAD_OUTPUT_NORM,
)
PARAMETER_SCALARS = (GRAD_NORM, WEIGHT_NORM, UPDATE_RATIO)
LAYER_HISTOGRAMS = (ACTIVATIONS, INPUTS, GRAD_OUTPUTS)
PARAMETER_HISTOGRAMS = (GRADS, WEIGHTS)

# Scalars of the whole model: `overview/grad_norm` and these.
OVERVIEW = "overview"
STEPPED_GRAD_NORM = "stepped_grad_norm"
LOSS = "loss"
DROPPED_STEPS = "dropped_steps"
OVERFLOW_STEPS = "overflow_steps"

# Text: `hooklog/format` and so on. See `hooklog.schema.documents` for what each holds.
TEXT = "hooklog"
FORMAT = "format"
LAYERS = "layers"
SETTINGS = "settings"
OPTIMIZERS = "optimizers"
FINDING = "finding"


def tag(metric: str, name: str, prefix: str = "", label: str = "") -> str:
    """`prefix` is a watcher's, with its dot; `label` is a capture's."""
    return f"{label}_{metric}/{prefix}{name}" if label else f"{metric}/{prefix}{name}"


def finding_tag(kind: str, layer: str, prefix: str = "") -> str:
    """Each finding has a tag of its own, because TensorBoard thins the points of a shared one."""
    return tag(TEXT, f"{FINDING}.{kind}.{layer.removeprefix(prefix)}", prefix)
