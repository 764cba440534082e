"""The Lightning side of a rank. Every import of Lightning is in this package."""
