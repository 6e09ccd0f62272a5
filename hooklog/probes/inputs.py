"""What goes into each layer, and into the model."""

from hooklog.config import Config
from hooklog.probes.probe import Figures, Probe, Source
from hooklog.schema import metrics
from hooklog.stats.accumulators import NORM, VALUES
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

INPUT = Channel("input", VALUES)
INPUT_GRAD_NORM = Channel("input gradient norm", NORM, is_gradient=True)
MODEL_INPUT = Channel("model input", VALUES)


class Inputs(Probe):
    record = "inputs"
    takes = {Source.INPUT: (INPUT,), Source.INPUT_GRADIENT: (INPUT_GRAD_NORM,)}

    @staticmethod
    def figures(report: Report) -> Figures:
        yield metrics.INPUTS, report[INPUT]
        yield metrics.GRAD_INPUT_NORM, report[INPUT_GRAD_NORM]


class ModelInput(Probe):
    """Only the rules read it."""

    takes = {Source.MODEL_INPUT: (MODEL_INPUT,)}

    def __init__(self, config: Config) -> None:
        self.is_on = config.diagnose is not False
