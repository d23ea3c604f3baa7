"""Horovod's all-reduce."""

BUILD_HOROVOD = "python -m stoke_lightning.build_horovod"
