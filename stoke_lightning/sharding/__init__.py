"""Where the parts of a tensor lie, and the tensor that acts as the whole one wherever they do."""
