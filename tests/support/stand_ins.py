"""Small servers on loopback that stand in for a SuperLink or a proxy, and certificates for them."""

import socket
import ssl
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from fedchi2_flwr.federation import certificates

# A name that no real resolver knows. The tests never ask one for it.
HOST = "superlink.test"


def local_resolver(**names):
    """Return a `getaddrinfo` that knows 127.0.0.1 and these names, and asks nobody."""
    real = socket.getaddrinfo

    def resolve(host, *arguments, **keywords):
        if host != "127.0.0.1" and host not in names:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real(names.get(host, host), *arguments, **keywords)

    return resolve


@contextmanager
def issuing_days_ago(days):
    """Within the block, certificates are dated as if they had been made earlier."""
    with mock.patch.object(certificates, "datetime") as clock:
        clock.now.return_value = datetime.now(UTC) - timedelta(days=days)
        yield


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.requests.append((self.command, self.path, dict(self.headers)))
        status, body = self.server.answer

        self.send_response(status, self.server.reason)
        self.send_header("content-length", len(body))
        self.end_headers()
        if self.command == "POST":
            self.wfile.write(body)

    do_HEAD = do_CONNECT = do_POST

    def date_time_string(self, timestamp=None):
        return super().date_time_string(time.time() + self.server.seconds_ahead)

    def log_message(self, *arguments):
        pass


class StandIn(ThreadingHTTPServer):
    """Gives every request the same `answer`, a status and a body, and keeps the `requests`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        # `server_bind` would look up the machine's name.
        self.socket.bind(self.server_address)
        self.server_activate()
        self.port = self.socket.getsockname()[1]
        self.answer = 200, b""
        self.reason = None
        self.seconds_ahead = 0
        self.requests = []
        # The folder whose certificate is shown, or None for plain HTTP.
        self.folder = None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def get_request(self):
        connection, peer = super().get_request()
        if self.folder:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(self.folder / "server.pem", self.folder / "server.key")
            connection = tls.wrap_socket(connection, server_side=True)
        return connection, peer

    def handle_error(self, request, client_address):
        pass

    def close(self):
        self.shutdown()
        self.server_close()
