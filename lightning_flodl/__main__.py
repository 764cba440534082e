"""`python -m lightning_flodl` is `flodl-lightning`."""

from .cli.main import main

main()
