"""The trainer: the other parts, composed in the order of a PyTorch loop."""

from functrain.train._settings import TrainerSettings
from functrain.train._state import TrainerState
from functrain.train._trainer import Trainer, make_trainer

__all__ = ["Trainer", "TrainerSettings", "TrainerState", "make_trainer"]
