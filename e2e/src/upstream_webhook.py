"""Stands in for machine-controller's webhook, with those of its defaults and refusals that a migration meets."""

import base64
import json
import ssl
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

PORT, VPC = int(sys.argv[1]), sys.argv[2]
FLATCAR = {
    "disableAutoUpdate": False,
    "disableLocksmithD": False,
    "disableUpdateEngine": False,
    "provisioningUtility": "ignition",
}


class RefusedError(Exception):
    pass


def admit_deployment(request: dict[str, Any]) -> list[Any]:
    provider = request["object"]["spec"]["template"]["spec"]["providerSpec"]["value"]
    cloud, system = provider["cloudProviderSpec"], provider.get("operatingSystemSpec")
    if cloud.get("vpcId") != VPC:
        raise RefusedError("there is no such VPC")
    if cloud.get("isSpotInstance") and cloud.get("spotInstanceConfig") is None:
        raise RefusedError("a spot instance needs spotInstanceConfig")
    if provider["operatingSystem"] == "flatcar":
        system = {key: (system or {}).get(key, default) for key, default in FLATCAR.items()}
    elif system is None:
        system = {"distUpgradeOnBoot": False}
    provider = {"caPublicKey": "", "sshPublicKeys": None, **provider, "operatingSystemSpec": system}
    patch = [
        {"op": "add", "path": "/spec/progressDeadlineSeconds", "value": 600},
        {"op": "add", "path": "/spec/template/spec/providerSpec/value", "value": provider},
    ]
    if cloud.get("isSpotInstance"):
        labels = {"k8c.io/aws-spot": "aws-node-termination-handler"}
        patch.append({"op": "add", "path": "/spec/template/spec/metadata/labels", "value": labels})
    return patch


def admit_machine(request: dict[str, Any]) -> list[Any]:
    machine, before = request["object"], request.get("oldObject")
    bypass = "kubermatic.io/bypass-no-spec-mutation-requirement"
    if bypass in machine["metadata"].get("annotations", {}):
        return [{"op": "remove", "path": "/metadata/annotations/" + bypass.replace("/", "~1")}]
    if before and before["spec"]["providerSpec"] != machine["spec"]["providerSpec"]:
        raise RefusedError("the spec of a Machine cannot change")
    return [{"op": "add", "path": "/spec/metadata/name", "value": machine["metadata"]["name"]}]


class Webhook(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        admit = admit_machine if request["kind"]["kind"] == "Machine" else admit_deployment
        try:
            patch = base64.b64encode(json.dumps(admit(request)).encode()).decode()
            review["response"] = {"uid": request["uid"], "allowed": True, "patchType": "JSONPatch", "patch": patch}
        except RefusedError as refusal:
            review["response"] = {"uid": request["uid"], "allowed": False, "status": {"message": str(refusal)}}
        body = json.dumps(review).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("server.crt", "server.key")
server = ThreadingHTTPServer(("127.0.0.1", PORT), Webhook)
server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
server.serve_forever()
