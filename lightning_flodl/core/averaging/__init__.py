"""How the ranks' parameters become one model."""
