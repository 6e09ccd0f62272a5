"""Shortcuts through TensorBoard's two data providers, and the tab's only use of private names.

`read_scalars` makes an object of each point, which is most of the time that a large heatmap takes. These
ask what stands behind the provider for the same points, and go straight to arrays.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

from hooklog.view.dashboard.resumes import Timed


def read_in_bulk(
    provider: Any, experiment: str, run: str, wanted: Collection[str], points: int, with_times: bool
) -> dict[str, Timed] | None:
    """None where no shortcut works, and the public method must answer or report the error."""
    # The exact class, because a subclass may check who is asking.
    kind = f"{type(provider).__module__}.{type(provider).__name__}"
    try:
        if kind == "tensorboard.data.grpc_provider.GrpcDataProvider":
            return _from_data_server(provider._stub, experiment, run, wanted, points, with_times)
        if kind == "tensorboard.backend.event_processing.data_provider.MultiplexerDataProvider":
            return _from_multiplexer(provider._multiplexer, run, wanted, points, with_times)
    except Exception:
        return None
    return None


def _from_data_server(
    stub: Any, experiment: str, run: str, wanted: Collection[str], points: int, with_times: bool
) -> dict[str, Timed]:
    from tensorboard.data.proto.data_provider_pb2 import ReadScalarsRequest

    request = ReadScalarsRequest(
        experiment_id=experiment,
        plugin_filter={"plugin_name": "scalars"},
        run_tag_filter={"runs": {"names": [run]}, "tags": {"names": list(wanted)}},
        downsample={"num_points": points},
    )
    return {
        series.tag_name: _timed(series.data.step, series.data.value, series.data.wall_time if with_times else ())
        for entry in stub.ReadScalars(request).runs
        for series in entry.tags
    }


def _from_multiplexer(
    multiplexer: Any, run: str, wanted: Collection[str], points: int, with_times: bool
) -> dict[str, Timed]:
    found = {}
    for tag in multiplexer.PluginRunToTagToContent("scalars")[run].keys() & set(wanted):
        events = multiplexer.Tensors(run, tag)
        if len(events) > points:
            events = [events[index] for index in np.linspace(0, len(events) - 1, points, dtype=int)]
        values = [(event.tensor_proto.float_val or event.tensor_proto.double_val)[0] for event in events]
        times = [event.wall_time for event in events] if with_times else ()
        found[tag] = _timed([event.step for event in events], values, times)
    return found


def _timed(steps: Any, values: Any, times: Any) -> Timed:
    return Timed(np.array(steps, np.int64), np.array(values, np.float64), np.array(times, np.float64))
