# torch-xla on two of its CPU devices, in fp32. It needs the extra `xla`.
trainer:
  strategy: stoke_xla
  precision: 32-true
data:
  init_args:
    batch_size: 64  # one process reads the whole batch
