"""What a verifier or a drafter runs, on the first rank of its replica."""
