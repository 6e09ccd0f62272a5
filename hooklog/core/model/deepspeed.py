"""What can be known of a model that a DeepSpeed engine trains.

The engine's optimizer updates flat copies of the parameters, once for each group, so neither tells that a step of
this model has ended. The engine is found on the call stack, and its own count of steps does.
"""

import sys
import weakref
from typing import Any

import torch
from torch import nn

from hooklog.core import internals


class DeepSpeed:
    """The DeepSpeed engine that trains one model, if there is one."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._engine: weakref.ref[Any] | None = None
        self._latest_step = -1

    @property
    def engine(self) -> Any:
        """None until an engine has been seen running the model."""
        return self._engine and self._engine()

    def look_for_engine(self) -> None:
        engine_class = internals.loaded_class("deepspeed.runtime.engine", "DeepSpeedEngine")
        for frame in internals.frames_from(sys._getframe() if engine_class and self.engine is None else None):
            caller = frame.f_locals.get("self") if "deepspeed" in frame.f_code.co_filename else None
            if isinstance(caller, engine_class) and any(module is self._model() for module in caller.modules()):
                self._engine = weakref.ref(caller)
                return

    def steps_with(self, optimizer: Any) -> bool:
        self.look_for_engine()
        return self.engine is not None and optimizer is self.engine.basic_optimizer

    def repeats_a_step(self) -> bool:
        """Whether the update under way is one more group of a step that has been counted."""
        if self._engine is None or (engine := self.engine) is None:
            return False
        earlier, self._latest_step = self._latest_step, engine.global_steps
        return bool(earlier == self._latest_step)

    @property
    def scales_the_loss(self) -> bool:
        if self._engine is None or (engine := self.engine) is None:
            return False
        autocasts = hasattr(engine, "torch_autocast_enabled") and engine.torch_autocast_enabled()
        return bool(engine.fp16_enabled() or (autocasts and engine.torch_autocast_dtype() is torch.float16))
