"""Implements the `flodl-lightning` command, which never imports torch."""
