"""The neutral checkpoint: what one plain process would have saved, whatever the engine. See docs/checkpoints.md."""
