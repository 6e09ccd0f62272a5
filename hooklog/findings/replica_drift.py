"""Data-parallel ranks' copies of a parameter have parted."""

from collections.abc import Iterator

import numpy as np

from hooklog.findings.trace import Symptom, Trace
from hooklog.stats.evidence import REPLICA_CORNERS

# Replicas agree bit for bit, but for kernels that are not deterministic.
_TOLERANCE = 1e-3


def replica_drift(trace: Trace) -> Iterator[Symptom]:
    for name, corners in trace.report[REPLICA_CORNERS].items():
        parameter = trace.report.facts.parameters.get(name)
        if parameter is None or corners.ndim == len(parameter.shape) or not np.isfinite(corners).all():
            continue
        if (gap := np.ptp(corners, axis=0).max()) > _TOLERANCE * (size := np.abs(corners).max()):
            message = (
                f"The ranks' copies of {name} differ by {gap:.3g}, among values of up to {size:.3g}, so their "
                f"gradients are not being averaged. Before {trace.the_backward}, call the DDP wrapper itself, not its "
                ".module or a method of that, and leave no_sync() for the last micro-batch."
            )
            yield Symptom("replica_drift", parameter.layer, -1, message)
            return
