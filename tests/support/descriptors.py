"""Descriptor sockets within one process."""

import socket

from lightning_flodl.wire.descriptors import DescriptorSocket


def paired():
    return tuple(map(DescriptorSocket, socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)))
