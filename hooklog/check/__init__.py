"""`check=True`: experiments on the first batch, and evidence from the first steps. Each check has a file of its own."""
