"""One file or folder for each engine. The public classes are exported by `stoke_lightning`."""
