"""FairScale's Pipe."""
