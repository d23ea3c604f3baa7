"""The engine-neutral checkpoint: what one plain process would have saved. See docs/reference/checkpoint-format.md."""
