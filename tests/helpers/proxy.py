"""A local TCP proxy, to drop a browser's connections to a test's server."""

import queue
import socket
import threading
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer


class Proxy(ThreadingTCPServer):
    """`server` is the `RunningServer` as reached through the proxy."""

    daemon_threads = True

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _ForwardingHandler)
        self.target_port = int(server.url.rpartition(":")[2])
        self.server = server._replace(url=f"http://127.0.0.1:{self.server_address[1]}")
        self.is_connected, self.connections = True, []
        self.is_dropping_replies, self.dropped_replies = False, queue.Queue()

    def wait_for_dropped_reply(self, text):
        while text not in self.dropped_replies.get(timeout=90):
            pass

    def filter_reply(self, data):
        if self.is_dropping_replies:
            self.dropped_replies.put(data)
            return b""
        return data

    def disconnect(self):
        self.is_connected = False
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def reconnect(self):
        self.is_connected, self.is_dropping_replies = True, False


class _ForwardingHandler(BaseRequestHandler):
    def handle(self):
        proxy = self.server
        proxy.connections.append(self.request)
        if not proxy.is_connected:
            return
        with socket.create_connection(("127.0.0.1", proxy.target_port)) as upstream:
            arguments = upstream, self.request, proxy.filter_reply
            threading.Thread(target=_forward_bytes, args=arguments, daemon=True).start()
            _forward_bytes(self.request, upstream, bytes)


def _forward_bytes(source, target, filter_data):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(filter_data(data))
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


@contextmanager
def start_proxy(server):
    with Proxy(server) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.disconnect()
            proxy.shutdown()
