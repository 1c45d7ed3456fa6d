"""The one weight that Keras sees in place of a table, and what it tells of Keras's doings."""

import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

import keras
import numpy as np

from fastemb import FastembError
from fastemb.keras._backends import backend
from fastemb.keras._steps import Pending

_CLIPPING = "give the table's own optimizer clip_gradient_min and clip_gradient_max"
_WAYS_OUT = {
    "global_clipnorm": _CLIPPING,
    "clipnorm": _CLIPPING,
    "clipvalue": _CLIPPING,
    "gradient_accumulation_steps": "it steps with every batch, so use a larger batch_size instead",
    "use_ema": "its rows are not averaged, so turn use_ema off if they must match the weights",
}


class StandIn(keras.Variable):
    """A trainable zero. Keras differentiates only towards trainable weights."""

    def __init__(self, pending: Pending, layer_name: str) -> None:
        super().__init__("zeros", shape=(), dtype="float32", autocast=False, name="stand_in")
        self.constraint = _StepTable(pending, layer_name)

    def assign(self, value: Any) -> Any:
        # Training assigns the backend's tensors, so a NumPy array is from a copy of the weights.
        if isinstance(value, np.ndarray) or sys._getframe(1).f_code.co_name == "set_weights":
            warnings.warn(
                "set_weights and restore_best_weights do not reach the table of the layer "
                f"{self.constraint.layer_name!r}, which keeps its rows. Use save_weights, or "
                "ModelCheckpoint(save_best_only=True), and then load_weights",
                stacklevel=3,
            )
        return super().assign(value)


class _StepTable(keras.constraints.Constraint):
    """Steps the table. An optimizer runs each constraint once, after all gradients are in."""

    def __init__(self, pending: Pending, layer_name: str) -> None:
        self.pending = pending
        self.layer_name = layer_name

    def __call__(self, weight: Any) -> Any:
        whose = f"the table of the layer {self.layer_name!r}"
        if self.pending.table.optimizer is None:
            raise FastembError(
                f"{whose} has no optimizer: set table.optimizer to train it, "
                "or the layer's trainable = False to freeze it"
            )
        if backend.is_replicated():
            raise FastembError(f"{whose} cannot be trained by several replicas: use one device")
        for optimizer in _calling_optimizers():
            _check_optimizer(optimizer, whose)
        backend.run(self.pending.step)
        return keras.ops.zeros((), "float32")


def _calling_optimizers() -> Iterator[keras.optimizers.Optimizer]:
    """Keras never shows a layer its optimizer, but runs a constraint from within `apply`."""
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name.endswith("apply"):
            caller = frame.f_locals.get("self")
            if isinstance(caller, keras.optimizers.Optimizer):
                yield caller


def _check_optimizer(optimizer: keras.optimizers.Optimizer, whose: str) -> None:
    scale = optimizer.loss_scale_factor
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or scale not in (None, 1):
        raise FastembError(
            f"loss scaling would hand scaled gradients to {whose}. Use mixed_bfloat16, or compile "
            "with auto_scale_loss=False and an optimizer that does not scale the loss"
        )
    for setting, way_out in _WAYS_OUT.items():
        if getattr(optimizer, setting):
            warnings.warn(
                f"the Keras optimizer's {setting} does not reach {whose}: {way_out}", stacklevel=1
            )
