"""What the tests and the benchmarks both run on. It is not installed."""
