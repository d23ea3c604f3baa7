"""The optimizer step that every engine and precision takes: loss scaling, master weights, clipping."""
