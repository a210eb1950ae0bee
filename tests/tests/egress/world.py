"""The world outside a run: a name server and web servers, in the network namespace that this starts in.

It works in its current folder, logs to `dns.log` and `web.log` there, and ends when its input does.
"""

import hashlib
import hmac
import json
import select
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
ADDRESSES_V6 = ["2001:db8::10", "2001:db8::11"]
UPSTREAM_PORT = 3128


def log(file: str, line: str) -> None:
    with open(file, "a") as out:
        out.write(line + "\n")


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def address_of(name: str) -> str | None:
    """Looks the name up in `zone`, whose lines are `NAME ADDRESS` and may change at any time."""
    return dict(line.split() for line in Path("zone").read_text().splitlines()).get(name)


def answer(query: bytes) -> bytes:
    labels, at = [], 12
    while query[at]:
        labels.append(query[at + 1 : at + 1 + query[at]].decode().lower())
        at += 1 + query[at]
    name, wanted = ".".join(labels), int.from_bytes(query[at + 1 : at + 3], "big")
    log("dns.log", name)
    address, record = address_of(name), b""
    if address and wanted == (28 if ":" in address else 1):
        packed = socket.inet_pton(family_of(address), address)
        record = struct.pack("!HHHIH", 0xC00C, wanted, 1, 1, len(packed)) + packed
    # A lookup is two questions, and a fickle name is answered only once.
    is_spent = name.startswith("fickle.") and Path("dns.log").read_text().split().count(name) > 2
    code = 2 if is_spent or name.startswith("failing.") else 0 if address else 3
    head = struct.pack("!HHHHH", 0x8180 | code, 1, bool(record), 0, 0)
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
        elif self.headers["X-Amz-Target"] == "secretsmanager.GetSecretValue":
            self.serve_secret(body)
        elif path == "/wait":
            self.rfile.read(1)
        else:
            super().do_GET()

    do_POST = do_GET

    def do_CONNECT(self) -> None:
        """As a company's proxy, which resolves the name itself."""
        log("web.log", f"CONNECT {self.path}")
        name, port = self.path.split(":")
        with socket.create_connection((address_of(name), int(port))) as server:
            self.send_response(200)
            self.end_headers()
            other = {server: self.connection, self.connection: server}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)
        self.close_connection = True

    def serve_secret(self, body: bytes) -> None:
        """Secrets Manager's GetSecretValue, for the secrets in `aws.json`, under Signature Version 4."""
        said = dict(part.split("=") for part in self.headers["Authorization"].split(" ", 1)[1].split(", "))
        date, names = self.headers["X-Amz-Date"], said["SignedHeaders"]
        scope = [date[:8], "eu-west-1", "secretsmanager", "aws4_request"]
        signed = [f"{name}:{self.headers[name]}" for name in names.split(";")]
        request = "\n".join(["POST", self.path, "", *signed, "", names, hashlib.sha256(body).hexdigest()])
        text = "\n".join(["AWS4-HMAC-SHA256", date, "/".join(scope), hashlib.sha256(request.encode()).hexdigest()])
        key = b"AWS4aws-secret-key"
        for part in [*scope, text]:
            key = hmac.digest(key, part.encode(), "sha256")
        secret = json.loads(Path("aws.json").read_text()).get(json.loads(body)["SecretId"])
        if (said["Credential"], said["Signature"]) != ("/".join(["AKIATEST", *scope]), key.hex()):
            self.reply(400, {}, b'{"__type": "InvalidSignatureException"}')
        elif secret is None:
            self.reply(400, {}, b'{"__type": "ResourceNotFoundException"}')
        else:
            self.reply(200, {}, json.dumps({"SecretString": secret}).encode())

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

    def __init__(self, address: str, port: int) -> None:
        self.address_family = family_of(address)
        super().__init__((address, port), Web)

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
    commands += [f"address add {address} dev lo nodad" for address in ADDRESSES_V6]
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
    names = socket.socket(type=socket.SOCK_DGRAM)
    names.bind((ADDRESSES[-1], 53))
    threading.Thread(target=serve_names, args=[names], daemon=True).start()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("server.crt", "server.key")
    web = [(address, port) for address in ["0.0.0.0", *ADDRESSES_V6] for port in [80, 443]]
    for address, port in [*web, (ADDRESSES[-1], UPSTREAM_PORT)]:
        server = Server(address, port)
        server.tls = tls if port == 443 else None
        threading.Thread(target=server.serve_forever, daemon=True).start()
    print("ready", flush=True)
    sys.stdin.read()


main()
