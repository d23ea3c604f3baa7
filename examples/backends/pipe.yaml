# One process that splits the layers over two devices, with fp16 weights and no masters.
trainer:
  strategy:
    class_path: stoke_lightning.StokePipeStrategy
    init_args:
      balance: [2, 3]
      chunks: 2
  precision: 16-true
optimizer:  # in place of the model's AdamW, whose second moments would underflow in fp16
  class_path: torch.optim.SGD
  init_args:
    lr: 0.4
    momentum: 0.9
data:
  init_args:
    batch_size: 64  # one process reads the whole batch
