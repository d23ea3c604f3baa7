# Sharded optimizer state and gradients, with APEX's O2: fp16 weights and fp32 masters.
trainer:
  strategy:
    class_path: stoke_lightning.StokeOSSSDDPStrategy
    init_args:
      reduce_buffer_size: 4096
  precision:
    class_path: stoke_lightning.StokeApexPrecision
    init_args:
      opt_level: O2
      loss_scale: 128
