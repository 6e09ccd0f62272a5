"""Run.heatmap, judged by the pixels that it draws."""

import math

import numpy as np
import pytest
from handmade import Handmade
from matplotlib.backends.backend_agg import FigureCanvasAgg

import hooklog

LOWEST, HIGHEST, NONFINITE, ZERO, EMPTY = "#440154", "#fde725", "#e11d62", "#000000", "#ffffff"


def render(figure):
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[::-1, :, :3]


def colors_near(figure, pixels, row, column, reach=6):
    x, y = figure.axes[0].transData.transform((column, row)).astype(int)
    patch = pixels[y - reach : y + reach, x - reach : x + reach].reshape(-1, 3)
    return ["#" + bytes(pixel).hex() for pixel in patch]


def cells(figure, rows, columns):
    """The commonest colour in each cell."""
    pixels = render(figure)
    found = [[colors_near(figure, pixels, row, column) for column in range(columns)] for row in range(rows)]
    return [[max(set(cell), key=cell.count) for cell in row] for row in found]


def test_each_kind_of_cell_has_its_own_look(tmp_path):
    file = Handmade(tmp_path, ["z", "$a_{$"])
    file.step(0, {"activation_std/z": 1e-12, "activation_std/$a_{$": 10})
    file.step(10, {"activation_std/z": 0, "activation_std/$a_{$": 1, "activation_nonfinite/$a_{$": 2})
    file.step(20, {"activation_nonfinite/$a_{$": 128})
    figure = hooklog.read(tmp_path).heatmap("activation_std")
    assert cells(figure, 2, 3) == [[LOWEST, ZERO, EMPTY], [HIGHEST, NONFINITE, NONFINITE]]
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["z", "$a_{$"]
    assert [label.get_text() for label in figure.axes[0].get_xticklabels()] == ["0", "10", "20"]
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_relative_shows_change_and_not_size(tmp_path):
    file = Handmade(tmp_path, ["a", "b"], ["a.weight", "b.weight"])
    file.step(0, {"grad_norm/a.weight": 1e-6, "grad_norm/b.weight": 100})
    file.step(1, {"grad_norm/a.weight": 1e-4, "grad_norm/b.weight": 100})
    (start, grown), steady = cells(hooklog.read(tmp_path).heatmap("grad_norm", relative=True), 2, 2)
    assert steady == [start, start]
    assert grown == "#803a06"


def test_one_bad_cell_among_thousands_of_steps_is_drawn(tmp_path):
    file = Handmade(tmp_path, ["a", "b"])
    for step in range(3000):
        spike, fault = 1e6 if step == 1001 else 1, math.inf if step == 2002 else 1
        file.step(step, {"grad_output_norm/a": spike, "grad_output_norm/b": fault})
    figure = hooklog.read(tmp_path).heatmap("grad_output_norm")
    pixels = render(figure)
    assert HIGHEST in colors_near(figure, pixels, 0, 1001)
    assert NONFINITE in colors_near(figure, pixels, 1, 2002)


@pytest.mark.parametrize("metric", ["activation_std", "val_activation_mean", "dead_units"])
@pytest.mark.parametrize(("value", "scale", "relative"), [(0, "log", True), (math.nan, "linear", False)])
def test_a_run_with_nothing_to_scale_still_draws(tmp_path, metric, value, scale, relative):
    Handmade(tmp_path, ["a"]).step(0, {f"{metric}/a": value})
    figure = hooklog.read(tmp_path).heatmap(metric, scale=scale, relative=relative)
    assert cells(figure, 1, 1) != [[EMPTY]]


def test_bad_arguments_name_the_choices(tmp_path):
    Handmade(tmp_path, ["a"]).step(0, {"dead_units/a": 0.5, "activations/a": ([0, 1], [1])})
    run = hooklog.read(tmp_path)
    with pytest.raises(hooklog.RunError, match=r"no metric 'activations' to draw\. It has: dead_units\."):
        run.heatmap("activations")
    with pytest.raises(ValueError, match='"log", "linear" or None'):
        run.heatmap("dead_units", scale="sqrt")
