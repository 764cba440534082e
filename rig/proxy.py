"""A link between two hosts as a TCP proxy on the loopback address. It counts bytes, and can be slow, long or broken."""

import queue
import socket
import threading
import time
from contextlib import suppress


def _start(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


class Proxy:
    """`rate` is in bytes per second each way, over all connections, and `delay` in seconds each way."""

    def __init__(self, target, rate=None, delay=0.0):
        self.rate = rate
        self.delay = delay
        self.carried = [0, 0]
        self.connections = 0
        self.target = target
        self._free_at = [0.0, 0.0]
        self._lock = threading.Lock()
        self._sockets = []
        self._forgotten = set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        _start(self._accept)

    def cut(self):
        """Both ends see their connections close."""
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def forget(self):
        """As a NAT does: the connections stay open, and carry nothing more."""
        self._forgotten |= set(self._sockets)

    def close(self):
        self.cut()
        for each in (self._listener, *self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                far = self._listener.accept()[0]
                try:
                    near = socket.create_connection(("127.0.0.1", self.target))
                except OSError:
                    far.close()
                    continue
                self._sockets += [far, near]
                self.connections += 1
                for way, (source, sink) in enumerate(((far, near), (near, far))):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    _start(self._read, source, due := queue.SimpleQueue(), way)
                    _start(self._write, sink, due)

    def _read(self, source, due, way):
        data = True
        while data:
            try:  # Connections take turns of a twentieth of a second at most.
                data = source.recv(min(2**16, int((self.rate or 2**30) / 20)))
            except OSError:
                data = b""
            if source in self._forgotten:
                continue
            with self._lock:
                self.carried[way] += len(data)
                start = max(time.monotonic() - 0.01, self._free_at[way])
                through = self._free_at[way] = start + (len(data) / self.rate if self.rate else 0.0)
            time.sleep(max(0.0, through - time.monotonic()))
            due.put((time.monotonic() + self.delay, data))

    def _write(self, sink, due):
        with suppress(OSError):
            while True:
                when, data = due.get()
                time.sleep(max(0.0, when - time.monotonic()))
                if not data:
                    return sink.shutdown(socket.SHUT_WR)
                sink.sendall(data)
