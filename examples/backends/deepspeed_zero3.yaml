# ZeRO stage 3, with bf16 weights and fp32 masters.
trainer:
  strategy: stoke_deepspeed_zero3
  precision: stoke_deepspeed_bf16
