"""What is measured, a small file each."""
