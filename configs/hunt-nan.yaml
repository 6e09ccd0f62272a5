# For a run that ends in NaN: learn at which step and in which layer it starts, and what grew beforehand.
# Afterwards: hooklog report RUN

# Check every step, and write out the latest 50 when one goes wrong. This slows the steps between samples too.
flight_recorder: 50

every: 10

# weights and updates show an optimizer that is running away.
record: [activations, gradients, weights, updates]

# The outliers are the point here, so histograms keep them where they are.
tails: keep
