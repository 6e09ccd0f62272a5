# Every option at its default. Copy this file, keep the lines that you change, and pass it:
#   hooklog.watch(model, config="my-config.yaml")

# Sample the first step, then each multiple of this. Remove the line to follow a Trainer's logging interval.
every: 50

# Sample nothing before this step.
start: 0

# Leave at least this many seconds between samples. Single process only.
min_seconds: null

# Share of training time that hooklog may use, such as 0.01. Due samples are skipped to keep it. Single process only.
budget: null

# Record exactly these layers: name globs ("blocks.*", "**.attn"), "type:Linear" or "re:...". Quote each one.
# With none: leaf modules other than dropout, modules that hold parameters, and the members of a ModuleList.
include: null

# Leave out these modules and all inside them. It wins over include.
exclude: null

# Any of activations, gradients, inputs, gradient_histograms, weights, updates, attention, routing, precision and optimizer.
record: [activations, gradients]

# Values drawn for each histogram. null uses them all.
histogram_values: 8192

# Most buckets in a histogram.
bins: 64

# fold moves far outliers into a histogram's end buckets. keep never does.
tails: fold

# Goes after the slash of every tag, to keep several models apart in one run.
prefix: ""

# Look for findings: true, false, or thresholds such as {dead_units: 0.9}.
diagnose: true

# Keep a cheap per-layer record of this many latest steps, sampled or not.
flight_recorder: 0

# Sample the first 20 steps, and run experiments on a real batch. They wait for the device.
check: false

# Save the batch of a step whose loss is non-finite or spikes. This stores your data.
keep_bad_steps: false

# Also raise hooklog.BadStepError before that step's update. This waits for the device once a step.
stop_on_bad_step: false

# false gives a watcher that does nothing, as does HOOKLOG_DISABLE=1 in the environment.
enabled: true

# Raise hooklog's own failures rather than warn.
strict: false

# Also send to the run that you have started in any of wandb and mlflow.
trackers: []
