"""What `specdec doctor` reports, checks and times, on random weights."""
