# ZeRO stage 2, with fp16 weights and fp32 masters.
trainer:
  strategy:
    class_path: stoke_lightning.StokeDeepSpeedStrategy
    init_args:
      stage: 2
      reduce_bucket_size: 65536
  precision: stoke_deepspeed
