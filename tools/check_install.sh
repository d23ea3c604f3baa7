#!/usr/bin/env bash
# Installs the committed package as a user would, outside the checkout and with no extras, and trains with it.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

cat > train.py <<'PY'
import lightning as L
import torch
from lightning.pytorch.demos.boring_classes import BoringModel

import stoke_lightning

assert "site-packages" in stoke_lightning.__file__
model = BoringModel()
before = model.layer.weight.detach().clone()
trainer = L.Trainer(strategy="stoke_oss_sddp", precision="stoke_apex", accelerator="cpu", devices=2, max_epochs=1)
trainer.fit(model)
trainer.save_checkpoint("a.ckpt")
assert model.layer.weight.isfinite().all() and not torch.equal(before, model.layer.weight)
PY

git clone -q "$root" source
"${PYTHON:-python3}" -m venv builder
builder/bin/pip wheel -q --no-deps -w dist ./source
for package in dist/*.whl "git+file://$root"; do
    echo "== $package"
    rm -rf env a.ckpt
    "${PYTHON:-python3}" -m venv env
    env/bin/pip install -q --no-compile -c "$root/constraints.txt" torch
    env/bin/pip install -q --no-compile -c "$root/constraints.txt" "$package"
    timeout 300 env/bin/python train.py > train.log 2>&1 || { cat train.log; exit 1; }
    timeout 300 env/bin/stoke doctor
    timeout 300 env/bin/stoke inspect a.ckpt
    env/bin/python - <<'PY'
import sys
import time

import lightning

start = time.perf_counter()
import stoke_lightning

print(f"Importing the package adds {time.perf_counter() - start:.2f} s to Lightning.")
assert not {"deepspeed", "fairscale", "horovod", "torch_xla"} & set(sys.modules)
PY
done
