# One device, in fp64.
trainer:
  strategy: stoke_single
  precision: 64-true
  devices: 1
data:
  init_args:
    batch_size: 64  # one process reads the whole batch
