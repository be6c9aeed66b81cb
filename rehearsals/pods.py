"""Runs the manifests' pods as KubeRay would, each in a network namespace. Nothing leads out of their network."""

import ctypes
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil

from tests.servers import BIN

_CLONE_NEWNET = 0x40000000
_SECRETS = {"api_key": secrets.token_hex(32), "auth_token": secrets.token_hex(32)}
API_KEY, RAY_TOKEN = _SECRETS.values()


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


class Pod:
    def __init__(self, group, index, folder):
        self.group = group
        self.is_head = index == 0
        self.namespace = f"specdec-{os.getpid()}-{index}"
        self.address = f"192.0.2.{index + 1}"  # a range that is set aside for examples
        self._folder = folder
        self._log = folder / f"{self.namespace}.log"
        self.process = None

    def start(self, head):
        flags = dict(self.group.spec["rayStartParams"])
        # What KubeRay adds.
        flags |= {"node-ip-address": self.address, "dashboard-agent-listen-port": 52365, "num-gpus": self.group.gpus}
        if labels := self.group.spec.get("labels"):
            flags["labels"] = ",".join(f"{key}={value}" for key, value in labels.items())
        if self.is_head:
            role = ["--head", "--no-monitor", "--dashboard-host=0.0.0.0", f"--temp-dir={self._folder}"]
        else:
            role = [f"--address={head.address}:6379"]
        command = [BIN / "ray", "start", "--block", *role, *(f"--{name}={value}" for name, value in flags.items())]
        with self._log.open("a") as log:
            self.process = psutil.Popen(
                ["ip", "netns", "exec", self.namespace, *command], env=self._variables(), stdout=log, stderr=log
            )

    def kill(self):
        """All at once, as a power cut would."""
        if not self.process or self.process.poll() is not None:
            return
        for process in [self.process, *self.process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def passes(self, kind):
        """As the kubelet asks: with no token, and over HTTP from outside the pod."""
        assert self.process.poll() is None, self._log.read_text()
        probe = self.group.container[kind]
        if "exec" in probe:
            command = [part.replace("/tmp/", f"{self._folder}/") for part in probe["exec"]["command"]]
            return subprocess.run(["ip", "netns", "exec", self.namespace, *command]).returncode == 0
        url = f"http://{self.address}:{probe['httpGet']['port']}{probe['httpGet']['path']}"
        with suppress(httpx.TransportError):
            return httpx.get(url, timeout=probe.get("timeoutSeconds", 1), trust_env=False).is_success
        return False

    def _variables(self):
        variables = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": RAY_TOKEN, "RAY_USAGE_STATS_ENABLED": "0"}
        variables.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", None)  # which would keep a node on its own loopback
        for name, variable in self.group.env.items():
            value = variable.get("value") or _SECRETS.get(variable["valueFrom"]["secretKeyRef"]["key"])
            if value:
                variables[name] = value
        return variables


@contextmanager
def running_pods(manifests, folder):
    """The head, then the fewest workers. Meanwhile this thread is in a namespace beside them, and sees them alone."""
    workers = [group for group in manifests.workers for _ in range(group.spec["minReplicas"])]
    pods = [Pod(group, index, folder) for index, group in enumerate([manifests.head, *workers])]
    switch = f"specdec-{os.getpid()}"
    with ExitStack() as stack:
        for namespace in switch, *(pod.namespace for pod in pods):
            ip("netns", "add", namespace)
            stack.callback(ip, "netns", "delete", namespace)
            ip("-n", namespace, "link", "set", "lo", "up")
        ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        ip("-n", switch, "address", "add", "192.0.2.254/24", "dev", "bridge0")
        for index, pod in enumerate(pods):
            ip("-n", switch, "link", "add", f"pod{index}", "type", "veth", "peer", "eth0", "netns", pod.namespace)
            ip("-n", switch, "link", "set", f"pod{index}", "master", "bridge0", "up")
            ip("-n", pod.namespace, "address", "add", f"{pod.address}/24", "dev", "eth0")
            ip("-n", pod.namespace, "link", "set", "eth0", "up")
            ip("-n", pod.namespace, "route", "add", "default", "dev", "eth0")  # by which Ray finds its own address
            stack.callback(pod.kill)
        stack.enter_context(_inside(switch))
        yield pods


@contextmanager
def _inside(namespace):
    def enter(file):
        assert ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET) == 0

    with open("/proc/thread-self/ns/net") as original, open(f"/run/netns/{namespace}") as wanted:
        enter(wanted)
        try:
            yield
        finally:
            enter(original)
