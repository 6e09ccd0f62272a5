"""The heatmaps' colours. Both ramps keep their order for colour-blind readers."""

# Evenly spaced stops of viridis, whose lightness rises steadily.
SEQUENTIAL = ["#440154", "#472d7b", "#3b528b", "#2c728e", "#21918c", "#28ae80", "#5ec962", "#addc30", "#fde725"]

# Blue against orange. The middle is close to the page's colour, so that "no change" recedes.
DIVERGING = {
    "light": ["#0b3d78", "#3579b8", "#9cc4e0", "#f1efea", "#f5c07a", "#d97a1c", "#803a06"],
    "dark": ["#b5e0ff", "#56a0dd", "#2f6291", "#383a40", "#8f5c22", "#e0902f", "#ffdca0"],
}

# Non-finite cells are striped as well, since no one hue is distinct for everyone.
NONFINITE = "#e11d62"
ZERO = "#000000"

PALETTE = {"sequential": SEQUENTIAL, "diverging": DIVERGING, "nonfinite": NONFINITE, "zero": ZERO}
