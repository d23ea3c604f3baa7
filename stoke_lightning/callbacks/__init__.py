"""Callbacks whose numbers describe the whole model and the whole batch, under every strategy."""

from stoke_lightning.callbacks.activations import DumpActivations
from stoke_lightning.callbacks.check_loss import CheckLoss
from stoke_lightning.callbacks.checkpoint import Checkpoint, KeepNCheckpoints
from stoke_lightning.callbacks.checkpoint_parts import LoadCheckpointStates, SaveCheckpointState
from stoke_lightning.callbacks.compression import WeightCompression
from stoke_lightning.callbacks.eval_metrics import ModelEvalMetrics
from stoke_lightning.callbacks.extras import CheckpointExtras
from stoke_lightning.callbacks.flags import DebugArgsPath, GlobalFlags, ScopedTrainFlags, ScopedValidateFlags
from stoke_lightning.callbacks.flops import FlopUtilization
from stoke_lightning.callbacks.hooks import StokeCallback, register_global_callback
from stoke_lightning.callbacks.listener import Listener, LogInputSummaries
from stoke_lightning.callbacks.losses import EMALoss, SyncedLoss
from stoke_lightning.callbacks.norms import ComputeNorm
from stoke_lightning.callbacks.op_profiler import OpProfiler
from stoke_lightning.callbacks.param_groups import LogOptimizerParamGroup
from stoke_lightning.callbacks.parameter_count import ParameterCount
from stoke_lightning.callbacks.performance import PerfData, SavePerformanceData
from stoke_lightning.callbacks.rate import RateProfiler
from stoke_lightning.callbacks.run_folder import ArtifactDirCallback
from stoke_lightning.callbacks.selective_grad import SelectiveGrad
from stoke_lightning.callbacks.sparsity import LogSparsity, Sparsity
from stoke_lightning.callbacks.status import StatusReport
from stoke_lightning.callbacks.validation import ValidationCallback
from stoke_lightning.callbacks.weight_ema import WeightEMA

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
