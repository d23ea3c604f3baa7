"""One process runs each batch on several devices."""
