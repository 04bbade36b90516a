"""A proxy that inspects TLS, as a company's does. It serves every host from the lab's mirror.

The proxy needs a login, and so does the one registry behind it. Each request that is served is printed.
"""

import base64
import shutil
import ssl
import sys
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ADDRESS, PORT, MIRROR, PROXY_LOGIN, REGISTRY, REGISTRY_LOGIN = sys.argv[1:]
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
TLS.load_cert_chain("proxy.pem")


class Handler(BaseHTTPRequestHandler):
    def has_login(self, header: str, login: str) -> bool:
        return self.headers.get(header) == "Basic " + base64.b64encode(login.encode()).decode()

    def ask_for_login(self, status: int, header: str) -> None:
        self.send_response(status)
        self.send_header(header, 'Basic realm="lab"')
        self.end_headers()


class Tunnel(Handler):
    def do_CONNECT(self) -> None:
        if not self.has_login("Proxy-Authorization", PROXY_LOGIN):
            self.ask_for_login(407, "Proxy-Authenticate")
            return
        self.send_response(200)
        self.end_headers()
        with TLS.wrap_socket(self.connection, server_side=True) as inside:
            Site(inside, self.client_address, self.server)


class Site(Handler):
    def do_GET(self) -> None:
        host = self.headers["Host"]
        if host == REGISTRY and not self.has_login("Authorization", REGISTRY_LOGIN):
            self.ask_for_login(401, "WWW-Authenticate")
            return
        url = MIRROR + (self.path if host == REGISTRY else f"/{host}{self.path}")
        try:
            reply = urllib.request.urlopen(urllib.request.Request(url, method=self.command))
        except urllib.error.HTTPError as error:
            self.send_error(error.code)
            return
        print("served", host + self.path, flush=True)
        self.send_response(200)
        for name in ("Content-Type", "Content-Length", "Docker-Content-Digest"):
            if name in reply.headers:
                self.send_header(name, reply.headers[name])
        self.end_headers()
        shutil.copyfileobj(reply, self.wfile)

    def do_HEAD(self) -> None:
        self.do_GET()


ThreadingHTTPServer((ADDRESS, int(PORT)), Tunnel).serve_forever()
