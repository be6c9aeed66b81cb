"""Describes a model. Once that is cached, it needs neither torch nor transformers."""

from specdec.checkpoints.disk_cache import load_or_compute
from specdec.checkpoints.files import model_folder, small_files
from specdec.errors import ConfigError
from specdec.text.description_fields import ModelDescription


def describe_model(model: str) -> ModelDescription:
    def compute() -> ModelDescription:
        from specdec.text.introspection import introspect  # imports torch

        return introspect(model)

    try:
        return load_or_compute(ModelDescription, small_files(model_folder(model)), compute)
    except OSError as error:
        raise ConfigError(f"{model}: {error}") from error
