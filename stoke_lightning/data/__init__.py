"""Following a loader's position, so that a run can resume in the middle of an epoch. No Lightning here."""
