"""Build and run the Dockerfile with whichever container tool works on this machine."""

import json
import os
import platform
import shutil
import ssl
import subprocess
import sys
import tempfile
import uuid

import psutil

from tests.processes import REPOSITORY_ROOT, require_program, run_command

IMAGE_TAG = "localhost/liquid-stream-test"
FALLBACK_BASE_IMAGE = "localhost/liquid-stream-base"
CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


def select_engine():
    for program in "docker", "podman":
        if shutil.which(program) and subprocess.run([program, "info"], capture_output=True).returncode == 0:
            return DockerEngine(program)
    return BuildahEngine()


def format_environment(environment):
    return [f"--env={name}={value}" for name, value in environment.items()]


class DockerEngine:
    """Docker, or Podman, which has the same commands."""

    def __init__(self, program):
        self.program = program
        self.volume = f"liquid-stream-test-{uuid.uuid4().hex}"

    def build_image(self):
        subprocess.run([self.program, "build", "--tag", IMAGE_TAG, REPOSITORY_ROOT], check=True)

    def get_config(self):
        return json.loads(run_command(self.program, "image", "inspect", IMAGE_TAG))[0]["Config"]

    def get_run_command(self, command, environment):
        options = ["--rm", "--network=host", f"--volume={self.volume}:/data", *format_environment(environment)]
        return [self.program, "run", *options, f"--entrypoint={command[0]}", IMAGE_TAG, *command[1:]]

    def terminate_container(self, process):
        process.terminate()  # the client forwards the signal

    def close(self):
        run_command(self.program, "volume", "rm", "--force", self.volume)


class BuildahEngine:
    """buildah with chroot isolation, which needs no daemon, no namespaces and no image registry."""

    def __init__(self):
        self.program = require_program("buildah")
        self.volume = tempfile.mkdtemp()
        self.containers = []

    def build_image(self):
        if subprocess.run([self.program, "images", FALLBACK_BASE_IMAGE], capture_output=True).returncode:
            self.build_fallback_base_image()
        arguments = [f"--build-arg=BASE_IMAGE={FALLBACK_BASE_IMAGE}", "--build-arg=TORCH_BACKEND="]
        options = ["--isolation=chroot", "--format=docker", "--pull-never", f"--tag={IMAGE_TAG}"]
        subprocess.run([self.program, "build", *options, *arguments, REPOSITORY_ROOT], check=True)
        os.chown(self.volume, *map(int, self.get_config()["User"].split(":")))

    def build_fallback_base_image(self):
        """Build an equivalent of python:3.14-slim from minimal Debian and this machine's CPython and CA bundle."""
        assert sys.base_prefix != "/usr", "the fallback base image needs a relocatable Python, such as one from uv"
        container = run_command(self.program, "from", "scratch").strip()
        self.containers.append(container)
        root = run_command(self.program, "mount", container).strip()
        suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
        subprocess.run(
            [require_program("mmdebstrap"), "--variant=apt", "--include=ca-certificates", suite, root], check=True
        )
        shutil.copytree(sys.base_prefix, f"{root}/usr/local", symlinks=True, dirs_exist_ok=True)
        shutil.copy(ssl.get_default_verify_paths().cafile or CA_BUNDLE, root + CA_BUNDLE)
        environment = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "SSL_CERT_FILE": CA_BUNDLE, "PIP_CERT": CA_BUNDLE}
        run_command(self.program, "config", *format_environment(environment), container)
        run_command(self.program, "commit", "--format=docker", container, FALLBACK_BASE_IMAGE)

    def get_config(self):
        return json.loads(run_command(self.program, "inspect", "--type=image", IMAGE_TAG))["Docker"]["config"]

    def get_run_command(self, command, environment):
        """Each command gets a new container, so only the volume carries state between them."""
        container = run_command(self.program, "from", "--pull-never", IMAGE_TAG).strip()
        self.containers.append(container)
        # Remove the image's VOLUME, or buildah would mount an anonymous volume over `self.volume`.
        run_command(self.program, "config", "--volume=/data-", container)
        options = ["--isolation=chroot", f"--volume={self.volume}:/data", *format_environment(environment)]
        return [self.program, "run", *options, container, "--", *command]

    def terminate_container(self, process):
        """Signal the container's main process, as an engine does: the first descendant that is not buildah's."""
        descendants = psutil.Process(process.pid).children(recursive=True)
        next(child for child in descendants if not child.cmdline()[0].startswith("buildah")).terminate()

    def close(self):
        shutil.rmtree(self.volume)
        if self.containers:
            run_command(self.program, "rm", *self.containers)
