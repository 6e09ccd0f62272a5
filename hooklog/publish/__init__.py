"""The background thread's half: pooling, histograms and event files."""
