"""A TCP relay on loopback that can go silent, as a partitioned link does."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, listen, target):
        self._server = socket.create_server(listen)
        self._target = target
        self._connected = threading.Event()
        self._connected.set()
        self.cut, self.mend = self._connected.clear, self._connected.set
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.mend()
        with contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._server.accept()
                threading.Thread(target=self._join, args=(near,), daemon=True).start()

    def _join(self, near):
        with contextlib.suppress(OSError), near, socket.create_connection(self._target) as far:
            threading.Thread(target=self._pump, args=(far, near), daemon=True).start()
            self._pump(near, far)

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self._connected.wait()
                sink.sendall(data)
        self._connected.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
