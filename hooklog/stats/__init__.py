"""The numbers that pass from the training thread to the background one, and how they pool. No torch."""
