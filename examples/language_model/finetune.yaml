# stoke fit --config examples/language_model/finetune.yaml --data.path my.txt
seed_everything: 0
model:
  class_path: finetune.LanguageModel
  init_args:
    name: HuggingFaceTB/SmolLM2-135M  # or a folder
    lr: 1e-4
data:
  class_path: finetune.TextFile
  init_args:
    path: my.txt
    batch_size: 2
    max_tokens: 128
trainer:
  strategy: stoke_fsdp
  precision: 32-true  # stoke_bf16 on GPUs
  accelerator: cpu
  devices: 2
  max_epochs: 3
  accumulate_grad_batches: 2
  gradient_clip_val: 1.0
  log_every_n_steps: 5
  default_root_dir: runs/language_model
  callbacks:
    - class_path: stoke_lightning.callbacks.SyncedLoss
    - class_path: stoke_lightning.callbacks.Checkpoint  # `fit` resumes from its latest file
      init_args:
        every_n_steps: 100
    - class_path: stoke_lightning.callbacks.KeepNCheckpoints
      init_args:
        n: 2
