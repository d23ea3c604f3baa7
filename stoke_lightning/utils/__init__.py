"""Plumbing that knows nothing of training: settings, config files, name patterns."""
