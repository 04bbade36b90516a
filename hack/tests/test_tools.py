"""hack/tools against a release server on loopback, with nothing else on PATH."""

from __future__ import annotations

import functools
import hashlib
import http.server
import platform
import subprocess
import sys
import tarfile
import tempfile
import threading
import unittest
from pathlib import Path

TOOLS = Path(__file__).parent.parent / "tools"
ARCH = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine())
PROGRAMS = ["kubectl", "kube-apiserver", "kube-controller-manager", "kube-scheduler"]


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def script(path: Path, body: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def output(program: Path) -> str:
    return subprocess.check_output([program], text=True)


@unittest.skipUnless(platform.system() == "Linux", "the official releases are for Linux")
class ToolsTest(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.root = Path(scratch.name)
        self.bin = self.root / "cache/bin"
        self.publish_releases()

        handler = functools.partial(QuietHandler, directory=self.root / "site")
        server = http.server.HTTPServer(("127.0.0.1", 0), handler)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)
        self.mirror = f"http://127.0.0.1:{server.server_port}"

    def publish_releases(self) -> None:
        self.release = self.root / f"site/dl.k8s.io/release/v1.34.3/bin/linux/{ARCH}"
        for name in PROGRAMS:
            program = script(self.release / name, "echo v1.34.3 downloaded")
            (self.release / f"{name}.sha256").write_text(digest(program))

        folder = self.root / "site/github.com/etcd-io/etcd/releases/download/v3.6.4"
        folder.mkdir(parents=True)
        stem = f"etcd-v3.6.4-linux-{ARCH}"
        archive = folder / f"{stem}.tar.gz"
        with tarfile.open(archive, "w:gz") as members:
            members.add(script(self.root / "etcd", "echo etcd Version: 3.6.4 downloaded"), f"{stem}/etcd")
        (folder / "SHA256SUMS").write_text(f"{'0' * 64}  etcd-v3.6.4-other.zip\n{digest(archive)}  {archive.name}\n")

    def run_tools(self) -> subprocess.CompletedProcess[str]:
        environment = {"DROVER_CACHE": str(self.root / "cache"), "PATH": str(self.root / "path")}
        command = [sys.executable, TOOLS, "--mirror", self.mirror, "control-plane"]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    def test_downloads_each_program_once(self) -> None:
        self.assertEqual(self.run_tools().returncode, 0)
        for name in ["etcd", *PROGRAMS]:
            self.assertIn("downloaded", output(self.bin / name))
        again = self.run_tools()
        self.assertEqual((again.returncode, again.stderr), (0, ""))

    def test_refuses_a_download_with_the_wrong_checksum(self) -> None:
        script(self.release / "kubectl", "echo v1.34.3 altered")
        result = self.run_tools()
        self.assertEqual(result.returncode, 1)
        self.assertIn("checksum", result.stderr)
        self.assertEqual([path.name for path in self.bin.iterdir()], ["etcd"])

    def test_names_a_missing_download(self) -> None:
        (self.release / "kubectl").unlink()
        self.assertRegex(self.run_tools().stderr, "cannot download .*/kubectl: HTTP Error 404")

    def test_takes_from_path_only_the_right_version(self) -> None:
        script(self.root / "path/kubectl", "echo v1.34.3 installed")
        script(self.root / "path/kube-apiserver", "echo v1.34.30 installed")
        self.assertEqual(self.run_tools().returncode, 0)
        self.assertIn("installed", output(self.bin / "kubectl"))
        self.assertIn("downloaded", output(self.bin / "kube-apiserver"))

    def test_downloads_when_conda_fails(self) -> None:
        script(self.root / "path/micromamba", "echo no such package >&2; exit 1")
        result = self.run_tools()
        self.assertIn("no such package", result.stderr)
        self.assertIn("downloaded", output(self.bin / "etcd"))
