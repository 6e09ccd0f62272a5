"""The flight recorder's one probe. It runs at every step, so it takes only a norm of each tensor."""

from hooklog.probes.gradients import OUTPUT_GRAD_NORM
from hooklog.probes.probe import Probe, Settings, Source
from hooklog.stats.accumulators import NORM
from hooklog.stats.ledger import Channel

OUTPUT_NORM = Channel("output norm", NORM)
MODEL_INPUT_NORM = Channel("model input norm", NORM)


class Flight(Probe):
    """The norms of outputs, of their gradients and of the model's input."""

    takes = {
        Source.OUTPUT: (OUTPUT_NORM,),
        Source.MODEL_INPUT: (MODEL_INPUT_NORM,),
        Source.OUTPUT_GRADIENT: (OUTPUT_GRAD_NORM,),
    }

    def __init__(self, settings: Settings) -> None:
        self.is_on = True
