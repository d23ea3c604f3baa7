"""The short runs, each in processes of its own, that `stoke verify` and `stoke compare` make."""
