"""`stoke_fsdp`: flat parameters that call the collectives themselves."""
