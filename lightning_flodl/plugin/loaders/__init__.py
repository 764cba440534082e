"""What a rank steps on."""
