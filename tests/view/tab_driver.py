"""Uses the Layers tab as a person would, and reads its pixels."""

from playwright.sync_api import expect

# The commonest colour of each cell, or null where the canvas is transparent.
READ_CELLS = """(canvas, [rows, columns]) => Array.from({ length: rows }, (_, row) =>
  Array.from({ length: columns }, (_, column) => {
    const [width, height] = [canvas.width / columns, canvas.height / rows];
    const { data } = canvas.getContext("2d").getImageData(column * width, row * height, width, height);
    const counts = new Map();
    for (const pixel of new Uint32Array(data.buffer)) counts.set(pixel, (counts.get(pixel) ?? 0) + 1);
    const [pixel] = [...counts].sort((a, b) => b[1] - a[1])[0];
    const hex = (shift) => ((pixel >> shift) & 255).toString(16).padStart(2, "0");
    return pixel ? "#" + [0, 8, 16].map(hex).join("") : null;
  }))"""

expect.set_options(timeout=60_000)


class Tab:
    def __init__(self, page, board=None, inside_tensorboard=False, address=""):
        """With no `board`, the page is open already."""
        self.page = self.frame = page
        if inside_tensorboard:
            page.goto(board.url)
            page.get_by_role("tab", name="Layers").click()
            self.frame = page.frame_locator("iframe[src*=hooklog]")
        elif board:
            # The same document without the frame around it, which takes seconds to start.
            page.goto(f"{board.url}data/plugin_entry.html?name=hooklog#{address}")
        self.find = self.frame.locator
        self.settle()

    def settle(self):
        expect(self.find(".app")).to_have_attribute("aria-busy", "false")

    def choose(self, label, value):
        self.frame.get_by_label(label, exact=True).select_option(value)
        self.settle()

    def cells(self, rows=8, columns=10, panel=0):
        return self.find(".cells canvas").nth(panel).evaluate(READ_CELLS, [rows, columns])

    def point(self, action, row, column, rows=8, columns=10):
        cells = self.find(".cells").first
        box = cells.bounding_box()
        position = {"x": (column + 0.5) * box["width"] / columns, "y": (row + 0.5) * box["height"] / rows}
        getattr(cells, action)(position=position)

    def tooltip(self, *cell):
        self.point("hover", *cell)
        return self.find(".tooltip div").all_text_contents()

    def expect_rows(self, names):
        expect(self.find(".label .name")).to_have_text(names)

    def expect_selected(self, layer, step):
        expect(self.find(".detail h2 > *")).to_have_text([layer, f"step {step}"])
