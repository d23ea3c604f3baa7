# FairScale's FSDP. 16-mixed is Lightning's name for stoke_amp.
trainer:
  strategy: stoke_fairscale_fsdp
  precision: 16-mixed
