"""What keeps several ranks together in Lightning's loops: batches, stops, logged values and failures."""
