"""The original Stoke's config objects for DeepSpeed. A size of None leaves it to the strategy."""

from dataclasses import dataclass, field
from enum import Enum

from stoke_lightning.own_loop.configs import BackendOptions


class OffloadDevice(Enum):
    """Where DeepSpeed offloads optimizer state or parameters. `nvme` is refused."""

    none = "none"
    cpu = "cpu"
    nvme = "nvme"


@dataclass
class DeepspeedAIOConfig:
    """DeepSpeed's `aio` section. NVMe offload is not supported, so changing a field is an error."""

    block_size: int = 1048576
    ignore_unused_parameters: bool = True
    overlap_events: bool = True
    queue_depth: int = 8
    single_submit: bool = False
    thread_count: int = 1


@dataclass
class DeepspeedActivationCheckpointingConfig:
    """DeepSpeed's `activation_checkpointing` section, for models that call `deepspeed.checkpointing`."""

    contiguous_memory_optimization: bool = False
    cpu_checkpointing: bool = False
    number_checkpoints: int | None = None
    partition_activations: bool = False
    profile: bool = False
    synchronize_checkpoint_boundary: bool = False


@dataclass
class DeepspeedFlopsConfig:
    """DeepSpeed's `flops_profiler` section. Passing one turns the profiler on."""

    detailed: bool = True
    module_depth: int = -1
    output_file: str | None = None
    profile_step: int = 1
    top_modules: int = 1


@dataclass
class DeepspeedFP16Config:
    """The loss scale of `fp16="deepspeed"`: settings of `StokeDeepSpeedPrecision`. A `loss_scale` of 0 is dynamic."""

    hysteresis: int = 2
    initial_scale_power: int = 16
    loss_scale: float = 0.0
    loss_scale_window: int = 1000
    min_loss_scale: float = 1.0


@dataclass
class DeepspeedOffloadOptimizerConfig:
    """ZeRO's `offload_optimizer` section: keep the optimizer state on the CPU. NVMe is refused."""

    buffer_count: int = 4
    device: OffloadDevice | str = "cpu"
    fast_init: bool = False
    nvme_path: str = "/local_nvme"
    pin_memory: bool = False
    pipeline: bool = False
    pipeline_read: bool = False
    pipeline_write: bool = False


@dataclass
class DeepspeedOffloadParamConfig:
    """ZeRO's `offload_param` section: keep the parameter shards of stage 3 on the CPU. NVMe is refused."""

    buffer_count: int = 5
    buffer_size: int = 10**8
    device: OffloadDevice | str = "cpu"
    max_in_cpu: int = 10**9
    nvme_path: str = "/local_nvme"
    pin_memory: bool = False


@dataclass
class DeepspeedPLDConfig:
    """Progressive layer drop, which DeepSpeed has removed. Passing one is an error."""

    theta: float = 1.0
    gamma: float = 0.001


@dataclass
class DeepspeedTensorboardConfig:
    """DeepSpeed's `tensorboard` section, which is not supported. Passing one is an error."""

    output_path: str = ""
    job_name: str = "DeepSpeedJobName"


@dataclass
class DeepspeedZeROConfig:
    """DeepSpeed's `zero_optimization` section. A size of None takes the default of `StokeDeepSpeedStrategy`."""

    allgather_bucket_size: int = 5 * 10**8
    allgather_partitions: bool = True
    contiguous_gradients: bool = False
    grad_hook: bool = True
    ignore_unused_parameters: bool = False
    legacy_stage1: bool = False
    offload_optimizer: DeepspeedOffloadOptimizerConfig | None = None
    offload_param: DeepspeedOffloadParamConfig | None = None
    overlap_comm: bool = False
    reduce_bucket_size: int | None = None
    reduce_scatter: bool = True
    round_robin_gradients: bool = False
    stage: int = 0
    stage3_max_live_parameters: int | None = None
    stage3_max_reuse_distance: int | None = None
    stage3_prefetch_bucket_size: int | None = None
    stage3_param_persistence_threshold: int | None = None
    stage3_gather_fp16_weights_on_model_save: bool = False
    sub_group_size: int = 10**12


@dataclass
class DeepspeedConfig:
    """For `distributed="deepspeed"`: the config of `StokeDeepSpeedStrategy`. Its `fp16` is for `fp16="deepspeed"`."""

    activation_checkpointing: DeepspeedActivationCheckpointingConfig | None = field(
        default_factory=DeepspeedActivationCheckpointingConfig
    )
    aio: DeepspeedAIOConfig | None = field(default_factory=DeepspeedAIOConfig)
    auto_mpi_discovery: bool = True
    disable_allgather: bool = False
    dist_backend: BackendOptions | str | None = None
    distributed_port: int = 29500
    dump_state: bool = False
    flops_profiler: DeepspeedFlopsConfig | None = None
    fp16: DeepspeedFP16Config | None = None
    fp32_allreduce: bool = False
    gradient_predivide_factor: float = 1.0
    init_method: str = "env://"
    prescale_gradients: bool = False
    progressive_layer_drop: DeepspeedPLDConfig | None = None
    sparse_gradients: bool = False
    steps_per_print: int | None = None
    tensorboard: DeepspeedTensorboardConfig | None = None
    verbose: bool = True
    wall_clock_breakdown: bool = False
    zero_optimization: DeepspeedZeROConfig | None = field(default_factory=DeepspeedZeROConfig)
