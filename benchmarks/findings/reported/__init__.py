"""Training bugs rebuilt small from public reports, each with a fixed twin, and healthy runs that look odd."""
