# stoke fit --config examples/language_model/finetune.yaml --config examples/language_model/lora.yaml --data.path my.txt
model:
  class_path: lora.AdaptedModel
  init_args:
    name: HuggingFaceTB/SmolLM2-135M  # or a folder
    lr: 1e-3
    quantize: false  # true for QLoRA
trainer:
  default_root_dir: runs/lora
  plugins:
    - class_path: stoke_lightning.StokeCheckpointIO
      init_args:
        trainable_only: true
