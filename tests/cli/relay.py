# SPDX-License-Identifier: Apache-2.0
"""A TCP relay on loopback that can damage what a server sends."""

import socket
import threading
from contextlib import contextmanager, suppress


def pump(source, sink, damage):
    passed = 0
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(damage(data, passed))
            passed += len(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def intact(data, _):
    return data


@contextmanager
def relay(address, damage):
    """Gives an address that leads to `address`. `damage` gets bytes and their place in a stream."""
    place, token = address.split("/")
    server = ("127.0.0.1", int(place.rpartition(":")[2]))
    sockets, threads = [], []

    def start(target, *args):
        threads.append(threading.Thread(target=target, args=args, daemon=True))
        threads[-1].start()

    def accept(listener):
        with suppress(OSError):
            while True:
                sockets.append(near := listener.accept()[0])
                sockets.append(far := socket.create_connection(server))
                for each in (near, far):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                start(pump, near, far, intact)
                start(pump, far, near, damage)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        start(accept, listener)
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}/{token}"
        finally:
            for each in [listener, *sockets]:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
            for thread in threads:
                thread.join()
            for each in sockets:
                each.close()


def flip_every(period):
    """Flips a bit in every `period`th byte of each stream, which spares the handshake."""

    def damage(data, passed):
        data = bytearray(data)
        for at in range(period - 1 - passed % period, len(data), period):
            data[at] ^= 1
        return data

    return damage
