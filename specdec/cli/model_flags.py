"""The flags for a model that no config has, which several commands share."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, signature
from typing import Any

from specdec.cli import options
from specdec.cli.models import ModelOptions

_FLAGS = {
    "drafter": options.Drafter,
    "precision": options.Precision,
    "adapter": options.Adapter,
    "context_length": options.ContextLength,
    "cache_tokens": options.CacheTokens,
    "max_sequences": options.MaxSequences,
    "threads": options.Threads,
    "tensor_parallel": options.TensorParallel,
    "device": options.Device,
    "assignments": options.Assignments,
}


def with_model_flags(**own_flags: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Typer sees these flags and the shared ones in place of the command's `options`, which gets their values."""
    flags = _FLAGS | own_flags

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in flags}
            command(options=ModelOptions(**values), **arguments)

        parameters = list(signature(command).parameters.values())
        place = [parameter.name for parameter in parameters].index("options")
        parameters[place : place + 1] = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind) for name, kind in flags.items()
        ]
        run.__dict__["__signature__"] = signature(command).replace(parameters=parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
