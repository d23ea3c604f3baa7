"""Finding a job's devices and ranks, and connecting them."""
