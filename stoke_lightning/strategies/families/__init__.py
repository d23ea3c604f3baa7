"""What several strategies have in common, between `base.StokeStrategy` and the file of each name."""
