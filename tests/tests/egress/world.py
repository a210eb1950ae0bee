"""The world outside a run: a name server and web servers, in the network namespace that this starts in.

It works in its current folder, logs to `dns.log` and `web.log` there, and ends when its input does.
"""

import socket
import ssl
import struct
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

ADDRESSES = ["192.0.2.10", "192.0.2.11", "192.0.2.53"]


def log(file: str, line: str) -> None:
    with open(file, "a") as out:
        out.write(line + "\n")


def answer(query: bytes) -> bytes:
    """Looks the name up in `zone`, whose lines are `NAME ADDRESS` and may change at any time."""
    labels, at = [], 12
    while query[at]:
        labels.append(query[at + 1 : at + 1 + query[at]].decode().lower())
        at += 1 + query[at]
    name, wants_ipv4 = ".".join(labels), query[at + 1 : at + 3] == b"\0\1"
    log("dns.log", name)
    address = dict(line.split() for line in Path("zone").read_text().splitlines()).get(name)
    record = b""
    if address and wants_ipv4:
        record = struct.pack("!HHHIH", 0xC00C, 1, 1, 1, 4) + socket.inet_aton(address)
    head = struct.pack("!HHHHH", 0x8180 if address else 0x8183, 1, bool(record), 0, 0)
    return query[:2] + head + query[12 : at + 5] + record


def serve_names(server: socket.socket) -> None:
    while True:
        query, client = server.recvfrom(4096)
        server.sendto(answer(query), client)


class Web(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments, directory="www")

    def do_GET(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = " ".join(f"{name}={value}" for name, value in self.headers.items())
        log("web.log", f"{self.command} {self.headers['Host']}{self.path} {headers}")
        path, _, query = self.path.partition("?")
        if path.startswith("/git/"):
            self.serve_git(path, query, body)
        elif path == "/elsewhere":
            self.reply(302, {"Location": "https://other.example.com/hello"}, b"")
        elif path.startswith("/v1/") and self.headers["X-Vault-Token"] != "vault-token":
            self.reply(403, {}, b'{"errors": ["permission denied"]}')
        elif path == "/wait":
            self.rfile.read(1)
        else:
            super().do_GET()

    do_POST = do_GET

    def serve_git(self, path: str, query: str, body: bytes) -> None:
        variables = {
            "GIT_PROJECT_ROOT": str(Path.cwd()),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REQUEST_METHOD": self.command,
        }
        output = subprocess.check_output(["/usr/bin/git", "http-backend"], input=body, env=variables)
        head, _, content = output.partition(b"\r\n\r\n")
        self.reply(200, dict(line.split(": ", 1) for line in head.decode().splitlines()), content)

    def reply(self, status: int, headers: dict[str, str], content: bytes) -> None:
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(content))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    tls: ssl.SSLContext | None = None

    def server_bind(self) -> None:
        """The usual one looks up the host's name, and nothing here would answer."""
        self.socket.bind(self.server_address)

    def finish_request(self, request: Any, client_address: Any) -> None:
        log("web.log", "visit {}:{}".format(*request.getsockname()))
        super().finish_request(self.tls.wrap_socket(request, True) if self.tls else request, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Clients hang up in mid-handshake when they distrust the certificate."""


def main() -> None:
    commands = ["link set lo up", *(f"address add {address} dev lo" for address in ADDRESSES)]
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
    names = socket.socket(type=socket.SOCK_DGRAM)
    names.bind((ADDRESSES[-1], 53))
    threading.Thread(target=serve_names, args=[names], daemon=True).start()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("server.crt", "server.key")
    for port in [80, 443]:
        server = Server(("0.0.0.0", port), Web)
        server.tls = tls if port == 443 else None
        threading.Thread(target=server.serve_forever, daemon=True).start()
    print("ready", flush=True)
    sys.stdin.read()


main()
