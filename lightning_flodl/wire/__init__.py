"""Bytes on sockets, in shared memory and on disk."""
