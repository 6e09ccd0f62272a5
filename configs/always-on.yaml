# For every run, however long: rare samples, small files and a cap on the time they take.

every: 200

# Skip samples to stay within 1% of training time. With several processes, remove this line.
budget: 0.01

# Coarser histograms are cheaper to draw and to store. Means, extremes and norms are the same.
histogram_values: 2048
bins: 32
