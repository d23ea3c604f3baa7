# torch's FSDP, which gathers one linear layer at a time. bf16-mixed is Lightning's name for stoke_bf16.
trainer:
  strategy:
    class_path: stoke_lightning.StokeFSDPStrategy
    init_args:
      units: [Linear]
  precision: bf16-mixed
