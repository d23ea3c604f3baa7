# One process that splits each batch over two devices, with APEX's O3: fp16 weights and no masters.
trainer:
  strategy: stoke_dp
  precision: stoke_apex_o3
optimizer:  # in place of the model's AdamW, whose second moments would underflow in fp16
  class_path: torch.optim.SGD
  init_args:
    lr: 0.4
    momentum: 0.9
data:
  init_args:
    batch_size: 64  # one process reads the whole batch
