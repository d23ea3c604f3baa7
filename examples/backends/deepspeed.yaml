# DeepSpeed without sharding, with bf16 weights and no masters.
trainer:
  strategy: stoke_deepspeed
  precision: bf16-true
