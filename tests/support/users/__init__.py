"""Code as users write it, which must give the same results on sharded tensors."""
