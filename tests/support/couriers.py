"""Couriers within one process."""

import socket

from lightning_flodl.wire.courier import Courier


def paired():
    return tuple(map(Courier, socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)))
