"""The file and the folder: writing them safely, and reading them."""
