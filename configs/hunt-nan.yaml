# For a run that ends in NaN: learn at which step, in which layer and with which examples it starts, and what grew
# beforehand. Afterwards: hooklog report RUN

# Check every step, and write out the latest 50 when one goes wrong. This slows the steps between samples too.
flight_recorder: 50

# Save the batch of a step whose loss is non-finite or spikes, for hooklog.replay. This stores your data in the run.
keep_bad_steps: true

# Set this to end the run before that step's update, with weights that are still good. It waits for the device.
stop_on_bad_step: false

every: 10

# weights and updates show an optimizer that is running away.
record: [activations, gradients, weights, updates]

# The outliers are the point here, so histograms keep them where they are.
tails: keep
