"""Callbacks whose numbers describe the whole model and the whole batch, under every strategy."""

from stoke_lightning.callbacks.checkpoint import Checkpoint, KeepNCheckpoints
from stoke_lightning.callbacks.checkpoint_parts import LoadCheckpointStates, SaveCheckpointState
from stoke_lightning.callbacks.extras import CheckpointExtras
from stoke_lightning.callbacks.losses import EMALoss, SyncedLoss
from stoke_lightning.callbacks.parameter_count import ParameterCount
from stoke_lightning.callbacks.status import StatusReport
from stoke_lightning.callbacks.weight_ema import WeightEMA

__all__ = [
    "Checkpoint",
    "CheckpointExtras",
    "EMALoss",
    "KeepNCheckpoints",
    "LoadCheckpointStates",
    "ParameterCount",
    "SaveCheckpointState",
    "StatusReport",
    "SyncedLoss",
    "WeightEMA",
]
