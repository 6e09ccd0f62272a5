"""Reading a stored run: in Python, on the command line and in TensorBoard. No torch."""
