"""The public callbacks, which `__init__` hands out for the Lightning in use."""

from stoke_lightning.callbacks.base import StokeCallback, register_global_callback
from stoke_lightning.callbacks.checkpointing.checkpoint import Checkpoint, KeepNCheckpoints
from stoke_lightning.callbacks.checkpointing.extras import CheckpointExtras
from stoke_lightning.callbacks.checkpointing.parts import LoadCheckpointStates, SaveCheckpointState
from stoke_lightning.callbacks.compression.selective_grad import SelectiveGrad
from stoke_lightning.callbacks.compression.sparsity import LogSparsity, Sparsity
from stoke_lightning.callbacks.compression.weight_compression import WeightCompression
from stoke_lightning.callbacks.profiling.flops import FlopUtilization
from stoke_lightning.callbacks.profiling.op_profiler import OpProfiler
from stoke_lightning.callbacks.profiling.performance import PerfData, SavePerformanceData
from stoke_lightning.callbacks.profiling.rate import RateProfiler
from stoke_lightning.callbacks.reporting.activations import DumpActivations
from stoke_lightning.callbacks.reporting.eval_metrics import ModelEvalMetrics
from stoke_lightning.callbacks.reporting.listener import Listener, LogInputSummaries
from stoke_lightning.callbacks.reporting.losses import EMALoss, SyncedLoss
from stoke_lightning.callbacks.reporting.norms import ComputeNorm
from stoke_lightning.callbacks.reporting.param_groups import LogOptimizerParamGroup
from stoke_lightning.callbacks.reporting.parameter_count import ParameterCount
from stoke_lightning.callbacks.reporting.run_folder import ArtifactDirCallback
from stoke_lightning.callbacks.reporting.status import StatusReport
from stoke_lightning.callbacks.training.check_loss import CheckLoss
from stoke_lightning.callbacks.training.flags import DebugArgsPath, GlobalFlags, ScopedTrainFlags, ScopedValidateFlags
from stoke_lightning.callbacks.training.validation import ValidationCallback
from stoke_lightning.callbacks.training.weight_ema import WeightEMA
