# stoke fit --config examples/digits.yaml
seed_everything: 0
model:
  class_path: digits.Classifier  # digits.py lies beside this file
  init_args:
    lr: 1e-2
data:
  class_path: digits.Digits
  init_args:
    batch_size: 32  # of one rank
trainer:
  strategy: stoke_oss_sddp
  precision: stoke_apex
  accelerator: cpu
  devices: 2
  max_epochs: 15
  gradient_clip_val: 1.0
  log_every_n_steps: 20
  default_root_dir: runs
  callbacks:
    - class_path: stoke_lightning.callbacks.ParameterCount
    - class_path: stoke_lightning.callbacks.StatusReport
    - class_path: stoke_lightning.callbacks.SyncedLoss
    - class_path: stoke_lightning.callbacks.EMALoss
    - class_path: stoke_lightning.callbacks.WeightEMA
      init_args:
        decay: 0.9
    - class_path: stoke_lightning.callbacks.CheckpointExtras
      init_args:
        extras:
          dataset: digits
