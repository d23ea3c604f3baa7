# ZeRO stage 1, with APEX's O0, which is fp32.
trainer:
  strategy: stoke_deepspeed_zero1
  precision: stoke_apex_o0
