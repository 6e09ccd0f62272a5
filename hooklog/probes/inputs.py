"""What goes into each layer, and into the model."""

import numpy as np

from hooklog.probes.probe import Figures, Probe, Seen, Source, Truth, joined
from hooklog.schema import metrics
from hooklog.stats.accumulators import NORM, VALUES
from hooklog.stats.evidence import MODEL_INPUT
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

INPUT = Channel("input", VALUES)
INPUT_GRAD_NORM = Channel("input gradient norm", NORM, is_gradient=True)


class Inputs(Probe):
    """The histogram of a layer's first input, and the norm of its gradient."""

    record = "inputs"
    metrics = (metrics.INPUTS, metrics.GRAD_INPUT_NORM)
    takes = {Source.INPUT: (INPUT,), Source.INPUT_GRADIENT: (INPUT_GRAD_NORM,)}

    @staticmethod
    def figures(report: Report) -> Figures:
        yield metrics.INPUTS, report[INPUT]
        yield metrics.GRAD_INPUT_NORM, report[INPUT_GRAD_NORM]

    @staticmethod
    def reference(seen: Seen) -> Truth:
        norm = np.linalg.norm(joined(seen[Source.INPUT_GRADIENT]))
        return {metrics.INPUTS: joined(seen[Source.INPUT]), metrics.GRAD_INPUT_NORM: float(norm)}


class ModelInput(Probe):
    """The values of the model's own input, which only the rules read."""

    takes = {Source.MODEL_INPUT: (MODEL_INPUT,)}
