# Horovod, with APEX's O1. Build it first: python -m stoke_lightning.build_horovod
trainer:
  strategy: stoke_horovod
  precision: stoke_apex_o1
