"""Stands in for machine-controller's webhook: gives a MachineDeployment a default, and respells its provider spec."""

import base64
import json
import ssl
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROVIDER_SPEC = "/spec/template/spec/providerSpec/value"
PATCH = [
    {"op": "add", "path": "/spec/progressDeadlineSeconds", "value": 600},
    {"op": "add", "path": f"{PROVIDER_SPEC}/caPublicKey", "value": ""},
    {"op": "add", "path": f"{PROVIDER_SPEC}/sshPublicKeys", "value": None},
]


class Webhook(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        patch = base64.b64encode(json.dumps(PATCH).encode()).decode()
        request = review.pop("request")
        review["response"] = {"uid": request["uid"], "allowed": True, "patchType": "JSONPatch", "patch": patch}
        body = json.dumps(review).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("server.crt", "server.key")
server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Webhook)
server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
server.serve_forever()
