"""What is measured, a file each. A probe sees a tensor only through a `Reader`, so both threads can import it."""
