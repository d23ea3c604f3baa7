"""All that knows Lightning's private API: our loops, the run, and the table of patches."""
