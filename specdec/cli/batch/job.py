"""Runs a job's lines, one model at a time. A line that fails does not stop the others."""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from specdec.api.reply import Reply
from specdec.api.request import Request
from specdec.cli.batch.lines import Line
from specdec.cli.batch.local_media import media_parts_of
from specdec.cli.batch.outputs import Output
from specdec.cli.batch.resuming import Review, with_adapter
from specdec.cli.fields import given
from specdec.cli.models import Models
from specdec.config import ModelConfig
from specdec.errors import InvalidRequestError, SpecdecError
from specdec.progress import LoggedProgress


@dataclass
class Job:
    models: Models
    model: str | None  # of the lines that name none
    folder: Path  # from which the paths of media start
    output: Output
    # By the model's name, and whether it has to take media.
    _found: dict[tuple[str | None, bool], ModelConfig | SpecdecError] = field(default_factory=dict)

    def run(self, lines: Sequence[Line]) -> None:
        models = {line.key: model for line in lines if not line.error and (model := self._model_of(line))}
        for line in lines:
            name = line.fields.get("model") or self.model
            if line.key in models and isinstance(name, str) and name in models[line.key].adapters:
                line.adapter = name
        self.output.keep(Review(self.models, models, self.folder).is_current)
        waiting = [line for line in lines if line.key not in self.output.has_failed]
        bar = tqdm if sys.stderr.isatty() else LoggedProgress
        with bar(total=len(lines), initial=len(lines) - len(waiting), desc="answered", unit="lines") as progress:
            for model, group in _group(waiting, models):
                for line, results, digest in self._answer(model, group):
                    own_model = digest if line.key in models else None
                    source = given(request=line.request_digest, media=line.media_digest, model=own_model)
                    self.output.add(line, line.record(results) | {"job": {"lines": len(lines), **source}})
                    progress.update()
        self.output.finish()
        if num_failed := sum(self.output.has_failed.values()):
            raise InvalidRequestError(
                f"{num_failed} of {len(lines)} requests failed; see `error` in their lines of output"
            )

    def _model_of(self, line: Line) -> ModelConfig | None:
        own = line.fields.get("model")
        name = str(own) if own else self.model
        needs_vision = not name and bool(media_parts_of(line.fields))
        if (name, needs_vision) not in self._found:
            try:
                # The adapters of a model that no config has are known only by way of that model.
                is_adapter = self.model and name in self.models.options.keys.get("adapters", ())
                wanted = self.model if is_adapter else name
                self._found[name, needs_vision] = self.models.find(wanted, needs_vision=needs_vision)
            except SpecdecError as error:
                if not own and not needs_vision:  # the command is at fault, and not the line
                    raise
                self._found[name, needs_vision] = error
        model = self._found[name, needs_vision]
        if isinstance(model, SpecdecError):
            line.error = model
            return None
        return model

    def _answer(
        self, model: ModelConfig | None, lines: list[Line]
    ) -> Iterator[tuple[Line, list[Reply | SpecdecError], str | None]]:
        """Each line with its results, and the digest of the model that gave them."""
        if not model:
            yield from ((line, [], None) for line in lines)
            return
        begun: deque[tuple[Line, int]] = deque()  # with the number of its requests

        def requests() -> Iterator[Request]:
            for line in lines:
                of_line = line.requests(self.folder, self.models.limits)
                begun.append((line, len(of_line)))
                yield from of_line

        results: list[Reply | SpecdecError] = []
        with self.models.load(model) as engine:
            # At once, while the files are those that were loaded.
            adapters = {line.adapter for line in lines}
            digests = {name: with_adapter(engine.model_digest, model, name) for name in adapters}
            for result in engine.generate_many(requests()):
                results.append(result)
                while begun and begun[0][1] <= len(results):
                    line, count = begun.popleft()
                    yield line, results[:count], digests[line.adapter]
                    del results[:count]
        yield from ((line, [], digests[line.adapter]) for line, _ in begun)


def _group(lines: list[Line], models: dict[str, ModelConfig]) -> list[tuple[ModelConfig | None, list[Line]]]:
    """A line with an error stays with the line before it, which keeps the records in order."""
    groups: dict[str, tuple[ModelConfig | None, list[Line]]] = {}
    name = ""
    for line in lines:
        model = models.get(line.key)
        name = model.name if model else name
        groups.setdefault(name, (model, []))[1].append(line)
    return list(groups.values())
