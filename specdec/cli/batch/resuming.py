"""Decides which of an earlier run's records a resumed job keeps."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from specdec.cli.batch.lines import Line
from specdec.cli.batch.local_media import UnreadableError
from specdec.cli.batch.records import Stored
from specdec.cli.models import Models
from specdec.config import ModelConfig
from specdec.errors import InvalidRequestError, SpecdecError
from specdec.validation import quote


@dataclass
class Review:
    """What is gone, be it a model or a clip, cannot have changed, so its answers stay."""

    models: Models
    by_line: dict[str, ModelConfig]  # of the lines whose model was found
    folder: Path  # from which the paths of media start
    _digests: dict[str, str] = field(default_factory=dict)  # by the model's or the adapter's name
    _named: dict[str, str | None] = field(default_factory=dict)  # by a name in a record

    def is_current(self, line: Line, record: Stored) -> bool:
        """Raises if the job as a whole has gone over to another model."""
        model = self.by_line.get(line.key)
        if not record.job:
            if model and isinstance(record.model_name, str) and self._names_another(record.model_name, model):
                raise _another_model(line, record, model)
            return True

        has_changed = record.job.get("request") != line.request_digest
        earlier = record.job.get("model")
        if not model:
            return not has_changed
        if earlier == self._digest(model, line.adapter):
            return not has_changed and self._has_its_media(line, record)
        if record.has_failed:
            return False
        # An edit may have sent this one line to another model.
        if has_changed and (line.fields.get("model") or earlier in self._digests_in_use):
            return False
        raise _another_model(line, record, model)

    def _has_its_media(self, line: Line, record: Stored) -> bool:
        try:
            line.read_media(self.folder, self.models.limits)
        except UnreadableError:
            return True
        except SpecdecError:
            return record.has_failed
        return record.job.get("media") == line.media_digest

    @cached_property
    def _digests_in_use(self) -> set[str]:
        return set(map(self._digest, self.by_line.values()))

    def _digest(self, model: ModelConfig, adapter: str | None = None) -> str:
        from specdec.engine.identity import model_digest

        name = adapter or model.name
        if name not in self._digests:
            self._digests[name] = with_adapter(self._digest(model), model, adapter) if adapter else model_digest(model)
        return self._digests[name]

    def _names_another(self, name: str, model: ModelConfig) -> bool:
        """For a record that has only its model's name. A name that means nothing here may be this model's old one."""
        from specdec.checkpoints.files import is_on_the_hub

        if name == model.name:
            return False
        if name not in self._named:
            self._named[name] = None
            if not is_on_the_hub(name) or self.models.is_configured(name):
                with suppress(SpecdecError):
                    self._named[name] = self._digest(self.models.find(name, needs_drafter=False))
        if digest := self._named[name]:
            return digest != self._digest(model)
        is_hub_id = name.count("/") == 1 and not name.startswith((".", "/", "~"))
        return is_hub_id and model.name == model.verifier.model and is_on_the_hub(model.name)


def with_adapter(digest: str, model: ModelConfig, adapter: str | None) -> str:
    """From the model's digest, that of this adapter on it. It is stored, so it must stay the same in later releases."""
    from specdec.checkpoints.adapters import adapter_digest
    from specdec.checkpoints.disk_cache import json_digest

    return json_digest([digest, adapter_digest(model.adapters[adapter])])[:16] if adapter else digest


def _another_model(line: Line, record: Stored, model: ModelConfig) -> InvalidRequestError:
    name = line.adapter or model.name
    if record.model_name == name:
        problem = f"another model of the name {quote(name)}: its weights, files or settings have changed"
    else:
        problem = f"another model, {quote(record.model_name)}, and not by {quote(name)}"
    return InvalidRequestError(
        f"--resume: line {line.number} was answered by {problem}. Go on with that model, or start over with --overwrite"
    )
