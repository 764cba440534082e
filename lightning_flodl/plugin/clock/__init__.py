"""What the counters show."""
