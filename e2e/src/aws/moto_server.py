"""Serve moto on a loopback port, with the account that the lab's manifests expect.

moto invents its ids, so fixed ones can be had only from inside its process.
Usage: moto_server.py PORT ACCOUNT_JSON
"""

from __future__ import annotations

import gc
import json
import logging
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

if TYPE_CHECKING:
    from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment


def signature(question: dict[str, Any]) -> str:
    """Sign a request with botocore, which shares no code with drover, its nodes or the lab."""
    from botocore.auth import SigV4Auth  # type: ignore[import-untyped]
    from botocore.awsrequest import AWSRequest  # type: ignore[import-untyped]
    from botocore.credentials import Credentials  # type: ignore[import-untyped]

    keys = question["keys"]
    signer = SigV4Auth(Credentials(keys["AccessKeyId"], keys["SecretAccessKey"]), "sts", question["region"])
    request = AWSRequest(question["method"], question["url"], question["headers"], question["body"])
    request.context["timestamp"] = question["time"]
    return str(signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request))


def main(port: int, account: dict[str, Any]) -> None:
    # Every test starts moto, and the garbage collector would take a third of that time.
    gc.disable()
    # moto reads these as it is imported.
    Path("images.json").write_text(json.dumps(account["images"]))
    os.environ["MOTO_AMIS_PATH"] = "images.json"
    os.environ["MOTO_ENABLE_AMI_VALIDATION"] = "true"
    os.environ["MOTO_EC2_ENABLE_INSTANCE_TYPE_VALIDATION"] = "true"
    from moto.ec2.models import ec2_backends, elastic_block_store
    from moto.iam.models import iam_backends
    from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server
    from werkzeug.wrappers import Request, Response

    # moto's RunInstances drops a volume's IOPS and then misses them. The front checks them instead.
    elastic_block_store.IOPS_REQUIRED_VOLUME_TYPES.clear()

    ec2 = ec2_backends[account["id"]][account["region"]]
    with patch("moto.ec2.models.vpcs.random_vpc_id", return_value=account["vpc"]):
        vpc = ec2.create_vpc(account["network"], amazon_provided_ipv6_cidr_block=True)
    vpc.enable_dns_hostnames = True
    vpc.add_tag(account["clusterTag"], "shared")
    for wanted in account["subnets"]:
        with patch("moto.ec2.models.subnets.random_subnet_id", return_value=wanted["id"]):
            subnet = ec2.create_subnet(vpc.id, wanted["network"], availability_zone=wanted["zone"])
        subnet.add_tag(account["clusterTag"], "shared")
    with patch("moto.ec2.models.security_groups.random_security_group_id", return_value=account["group"]):
        ec2.create_security_group("workers", "Worker nodes", vpc.id).add_tag("role", "workers")
    with patch("moto.ec2.models.security_groups.random_security_group_id", return_value=account["eksGroup"]):
        ec2.create_security_group("eks-cluster-sg", "The EKS cluster's own", vpc.id)
    iam = iam_backends[account["id"]]["aws"]
    iam.create_role(account["profile"], "{}", "/", None, "", [], None)
    iam.create_instance_profile(account["profile"], "/", [account["profile"]])

    gc.freeze()
    gc.enable()

    # The front logs every request.
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    moto = DomainDispatcherApplication(create_backend_app)

    def serve(environment: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        is_ours = environment["PATH_INFO"] == "/lab/signature"
        app: WSGIApplication = Response(signature(json.loads(Request(environment).get_data()))) if is_ours else moto
        return app(environment, start_response)

    make_server("127.0.0.1", port, serve, threaded=True).serve_forever()


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(sys.argv[2]))
