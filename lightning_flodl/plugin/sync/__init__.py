"""What keeps the ranks alike: collectives, one model, and the checks at the start."""
