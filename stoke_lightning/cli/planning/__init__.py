"""What `stoke plan` computes: one traced step, and from it the memory and traffic of each way to train."""
