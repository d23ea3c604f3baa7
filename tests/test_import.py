"""Importing the package changes nothing for those who do not use it."""

import json
import sys

from tests.support import scripts

PROGRAM = """
import hashlib, json, sys
import lightning as L, torch
from tests.support.oracle import Net, Recipe, global_batches, loss_of

if sys.argv[1] == "with":
    import stoke_lightning

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
    def training_step(self, batch):
        return loss_of(self.net, batch) * torch.rand(())
    def configure_optimizers(self):
        return Recipe("AdamW").make_optimizer(self.net)

WATCHED = {"stoke_lightning", "fairscale", "horovod", "deepspeed"}
results = []
for strategy, devices, precision in [("auto", 1, None), ("auto", 1, "bf16-mixed"), ("auto", 1, 16), ("ddp", 2, 32)]:
    model = Model()
    trainer = L.Trainer(
        strategy=strategy, devices=devices, precision=precision, accelerator="cpu", max_epochs=2, gradient_clip_val=0.5,
        logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(global_batches(6), batch_size=None))
    digest = hashlib.sha256(b"".join(value.numpy().tobytes() for value in model.state_dict().values())).hexdigest()
    results.append([type(trainer.strategy).__name__, type(trainer.precision_plugin).__name__, digest])
if trainer.is_global_zero:
    print(json.dumps({"results": results, "modules": sorted(WATCHED & set(sys.modules))}))
torch.distributed.destroy_process_group()
"""


def test_other_trainers_are_bit_identical_and_no_engine_is_imported(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(PROGRAM)
    env = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    before, after = (json.loads(scripts.run(sys.executable, script, mode, env=env).stdout) for mode in ("no", "with"))
    assert after["results"] == before["results"]
    assert (before["modules"], after["modules"]) == ([], ["stoke_lightning"])
