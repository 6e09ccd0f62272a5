"""What TensorBoard does when a part of the plugin cannot work."""

import pytest
from handmade import Handmade
from serving import tensorboard

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("fast", "broken"),
    [
        ("true", "tensorboard.data.grpc_provider as m; m.GrpcDataProvider.read_scalars"),
        (
            "false",
            "tensorboard.backend.event_processing.data_provider as m; m.MultiplexerDataProvider.read_scalars",
        ),
        ("true", "hooklog.view.dashboard.bulk as m; m._from_data_server"),
    ],
    ids=["data server's shortcut", "multiplexer's shortcut", "public method"],
)
def test_each_way_to_read_scalars_works_alone(tmp_path, fast, broken):
    """Were TensorBoard to change under a shortcut, the tab would only get slower, unnoticed."""
    Handmade(tmp_path, ["fc"]).step(3, {"activation_std/fc": 2, "activation_std/other": 1})
    with tensorboard(tmp_path, f"--load_fast={fast}", before=f"import {broken} = None") as board:
        board.wait_for(".", "activation_std/other")
        curves = board.ask("curves", run=".", metric="activation_std", name=["fc", "absent"])
    assert curves == {"activation_std/fc": {"steps": [3], "values": [2]}}


def test_a_broken_tab_does_not_stop_tensorboard(tmp_path):
    with tensorboard(tmp_path, before="import sys; sys.modules['hooklog.view.grid'] = None") as board:
        listing = board.get("data/plugins_listing")
        assert "scalars" in listing and "hooklog" not in listing
        assert "The Layers tab failed to load" in board.output.read_text()
