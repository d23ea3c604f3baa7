#!/bin/sh
# Run it on both machines, with NODE=0 on the one that MAIN names and NODE=1 on the other.
# The arguments are those that you would give to python. DEVICES is the Trainer's `devices`.
exec torchrun --nnodes=2 --nproc-per-node="${DEVICES:-1}" \
    --node-rank="${NODE:?set it to 0 or 1}" \
    --master-addr="${MAIN:?set it to the address of node 0}" --master-port="${PORT:-29500}" \
    "$@"
