"""Reads the manifests in k8s/, without kustomize or a cluster."""

import json
import math
from functools import reduce
from pathlib import Path

import pytest
import yaml

from specdec.plan.config_file import parse_serve_config

ROOT = Path(__file__).parents[1]


def unshared(value):
    """A copy in which YAML's aliases are separate objects, as they are to kustomize."""
    return json.loads(json.dumps(value))


def read(path):
    return unshared(yaml.safe_load(path.read_text()))


def locate(document, pointer):
    *steps, last = [int(step) if step.isdigit() else step for step in pointer.split("/")[1:]]
    return reduce(lambda parent, step: parent[step], steps, document), last


def apply_patch(document, operation):
    """As much of JSON Patch as the overlay uses."""
    parent, key = locate(document, operation["path"])
    match operation:
        case {"op": "copy", "from": pointer} if key == "-":
            source, index = locate(document, pointer)
            parent.append(unshared(source[index]))
        case {"op": "add", "value": value} if isinstance(parent, dict):
            parent[key] = value
        case {"op": "replace", "value": value} if key in parent:
            parent[key] = value
        case _:
            pytest.fail(f"cannot apply {operation}")


def build(folder):
    kustomization, objects = read(folder / "kustomization.yaml"), {}
    for path in (folder / name for name in kustomization["resources"]):
        objects |= build(path) if path.is_dir() else {(resource := read(path))["kind"]: resource}
    for patch in kustomization.get("patches", ()):
        for operation in read(folder / patch["path"]):
            apply_patch(objects[patch["target"]["kind"]], operation)
    return objects


class Group:
    """The head, or a group of workers."""

    def __init__(self, spec):
        self.spec = spec
        self.labels = spec["template"]["metadata"]["labels"]
        self.pod = spec["template"]["spec"]
        (self.container,) = self.pod["containers"]
        self.env = {variable["name"]: variable for variable in self.container["env"]}
        self.cpus = int(spec["rayStartParams"]["num-cpus"])
        self.gpus = self.container["resources"]["limits"].get("nvidia.com/gpu", 0)

    def volume_at(self, path):
        (name,) = [mount["name"] for mount in self.container["volumeMounts"] if mount["mountPath"] == path]
        return {volume["name"]: volume for volume in self.pod["volumes"]}[name]

    def room_for(self, worker):
        """How many of its replicas one pod holds."""
        ranks = min(self.cpus // worker.cpus, self.gpus if worker.device == "cuda" else math.inf)
        return ranks // worker.tensor_parallel


class Manifests:
    def __init__(self, name):
        self.objects = build(ROOT / "k8s" / name)
        self.service = self.objects["RayService"]["spec"]
        self.cluster = self.service["rayClusterConfig"]
        self.head = Group(self.cluster["headGroupSpec"])
        self.workers = [Group(spec) for spec in self.cluster["workerGroupSpecs"]]
        self.groups = [self.head, *self.workers]
        self.ray_settings = self.objects["ConfigMap"]
        for group in self.groups:
            if {"configMapRef": self.ray_settings["metadata"]} in group.container.get("envFrom", ()):
                group.env = {name: {"value": value} for name, value in self.ray_settings["data"].items()} | group.env
        self.serve = yaml.safe_load(self.service["serveConfigV2"])
        self.config = parse_serve_config(self.serve)
        self.ports = {port["name"]: port["containerPort"] for port in self.head.container["ports"]}
