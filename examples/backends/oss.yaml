# Sharded optimizer state, with fp16 autocast. Both are given by class, for their settings.
trainer:
  strategy:
    class_path: stoke_lightning.StokeOSSStrategy
    init_args:
      broadcast_fp16: true
  precision:
    class_path: stoke_lightning.StokeAMPPrecision
    init_args:
      init_scale: 1024
