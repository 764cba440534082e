"""What `probe` measures, the throughput that follows from it, and the advice that follows from that."""
