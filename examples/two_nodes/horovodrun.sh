#!/bin/sh
# Run it once, on MAIN. It reaches OTHER by ssh, which must ask for no password, and finds the same paths there.
# The arguments are those that you would give to python. DEVICES is the Trainer's `devices`.
devices="${DEVICES:-1}"
exec horovodrun --gloo -np "$((2 * devices))" \
    -H "${MAIN:?set it to this machine}:$devices,${OTHER:?set it to the other machine}:$devices" \
    --network-interfaces "${INTERFACE:?set it to the interface between them, such as eth0}" \
    "$(command -v python)" "$@"
