"""Keeps a running application in step with the files that it was built from.

Serve builds an application again only if its config has changed, and a config names files, not their contents. So when
those have changed, the application submits its own config again, with a mark that makes it a new one.
"""

import asyncio
import logging
import time
from dataclasses import dataclass, field, replace
from typing import Any, Self

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema

from deployments.store import RayStore
from specdec.checkpoints.disk_cache import json_digest
from specdec.config import ModelConfig, ServerConfig
from specdec.errors import ConfigError
from specdec.plan.checks import check_model
from specdec.plan.heads import with_heads_colocated
from specdec.plan.revisions import configured_state, local_digests, pin_revisions
from specdec.protocol.changes import ModelState

logger = logging.getLogger("specdec")

_MARK = "SPECDEC_OUTDATED_SOURCES"
_POLL_SECONDS = 2


@dataclass(frozen=True)
class Sources:
    """What a config's `args` stood for at one time."""

    args: dict[str, Any]
    config: ServerConfig  # with its templates' text, and its hub models' commits
    digests: dict[str, str]
    states: dict[str, ModelState]  # that its models begin in
    read_at: float = field(compare=False)

    @classmethod
    def read(cls, args: dict[str, Any]) -> Self:
        now = time.time()
        config = ServerConfig.parse(args)
        for model in config.models:
            check_model(model)
        config = with_heads_colocated(pin_revisions(config))
        states = {model.name: configured_state(model) for model in config.models}
        return cls(args, config, local_digests(config.models), states, now)

    def store(self, model: str) -> RayStore:
        return RayStore(model, replace(self.states[model], build=repr(self.read_at)))

    def never_updated(self, models: list[ModelConfig]) -> list[ModelConfig]:
        """Without the folders that may be a trainer's to write to. It is the router that checks those."""
        kept = []
        for model in models:
            state = self.store(model.name).read()
            if not state.weights:
                is_as_configured = state.adapters == self.states[model.name].adapters
                kept.append(model if is_as_configured else model.model_copy(update={"adapters": {}}))
        return kept

    def check_before_loading(self, models: list[ModelConfig], *, with_weights: bool) -> None:
        """For a replica that starts later, and would mix new files with the old ones of the others."""
        found = local_digests(models, with_weights=with_weights)
        if any(self.digests.get(name, digest) != digest for name, digest in found.items()):
            self._build_again()

    async def follow_deploys(self) -> None:
        """Has each deploy of the same config serve what a fresh start would."""
        checked_at = self.read_at
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                checked_at = await asyncio.to_thread(self._check_if_deployed_since, checked_at)
            except RayError as error:
                logger.debug("the sources could not be checked: %s", error)

    def _check_if_deployed_since(self, checked_at: float) -> float:
        state = _client().get_serve_status(serve.get_replica_context().app_name).app_status
        # A deploy that is under way may be replacing these replicas already.
        if state.deployment_timestamp <= checked_at or state.status not in ("RUNNING", "UNHEALTHY"):
            return checked_at
        if not ray.get(_is_current.remote(self)):
            self._build_again()
        return state.deployment_timestamp

    def _build_again(self) -> None:
        details = _client().get_serve_details()
        # A deploy deletes the applications that it leaves out, other than those that code has started.
        configs = {name: each.get("deployed_app_config") for name, each in details["applications"].items()}
        ours = configs[serve.get_replica_context().app_name]
        if not ours:
            return
        # Of what is outdated, so that any number of replicas cause one build, even if their files differ.
        mark = json_digest([self.config.model_dump(mode="json"), self.digests])
        variables = ours.setdefault("runtime_env", {}).setdefault("env_vars", {})
        if variables.get(_MARK) == mark:
            return
        variables[_MARK] = mark
        logger.info("a model's files have changed, so the replicas are restarted")
        document = {
            "applications": list(filter(None, configs.values())),
            "target_capacity": details.get("target_capacity"),
            "config_id": details.get("applied_config_id"),
        }
        _client().deploy_apps(ServeDeploySchema.model_validate(document))


@ray.remote(num_cpus=0, max_calls=1)
def _is_current(sources: Sources) -> bool:
    """In a process of its own, since each remembers the commits that the hub has named."""
    try:
        return Sources.read(sources.args) == sources
    except ConfigError:  # the build will then report it
        return False


def _client() -> Any:
    return _get_global_client()
