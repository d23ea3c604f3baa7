"""Where each operator on a sharded tensor runs. `dispatch` chooses."""
