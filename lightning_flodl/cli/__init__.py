"""The `flodl-lightning` command. It never imports torch."""
