"""What the names and keyword arguments of Lightning's own strategies mean here."""
