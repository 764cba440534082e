"""Moves and stores bytes: on sockets, in shared memory and on disk."""
