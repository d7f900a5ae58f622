"""`dry_run`: a run's size, memory and time, from a little of its real work."""
