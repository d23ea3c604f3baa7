# torch DDP, with bf16 autocast.
trainer:
  strategy: stoke_ddp
  precision: stoke_bf16
