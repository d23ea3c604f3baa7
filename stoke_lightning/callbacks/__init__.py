"""Callbacks whose numbers describe the whole model and the whole batch, under every strategy."""

from typing import TYPE_CHECKING

from stoke_lightning.lightnings import exports

if TYPE_CHECKING:
    from stoke_lightning.callbacks._public import *

__all__ = [
    "ArtifactDirCallback",
    "CheckLoss",
    "Checkpoint",
    "CheckpointExtras",
    "ComputeNorm",
    "DebugArgsPath",
    "DumpActivations",
    "EMALoss",
    "FlopUtilization",
    "GlobalFlags",
    "KeepNCheckpoints",
    "Listener",
    "LoadCheckpointStates",
    "LogInputSummaries",
    "LogOptimizerParamGroup",
    "LogSparsity",
    "ModelEvalMetrics",
    "OpProfiler",
    "ParameterCount",
    "PerfData",
    "RateProfiler",
    "SaveCheckpointState",
    "SavePerformanceData",
    "ScopedTrainFlags",
    "ScopedValidateFlags",
    "SelectiveGrad",
    "Sparsity",
    "StatusReport",
    "StokeCallback",
    "SyncedLoss",
    "ValidationCallback",
    "WeightCompression",
    "WeightEMA",
    "register_global_callback",
]

__getattr__, __dir__ = exports.lazy_names(__name__, __all__)
