"""`specdec plan`."""

from specdec.cli.model_flags import with_model_flags
from specdec.cli.models import ModelOptions, check_default_config, is_config
from specdec.cli.options import (
    DEFAULT_CONFIG,
    Target,
)
from specdec.config import ModelConfig


@with_model_flags()
def plan(
    target: Target = str(DEFAULT_CONFIG),
    *,
    options: ModelOptions,
) -> None:
    """Check a model or a config and estimate its memory, without loading any weights."""
    from specdec.plan.checks import check_model
    from specdec.plan.config_file import check_config_file
    from specdec.plan.defaults import model_settings
    from specdec.plan.memory import describe

    check_default_config(target, "name a model, such as HuggingFaceTB/SmolLM2-360M-Instruct, or a config")
    if is_config(target):
        options.refuse_with_a_config()
        models = check_config_file(target).models
    else:
        settings = model_settings(target, downloads=False, **options.keys)
        models = [ModelConfig.parse(settings)]
    for model in models:
        check_model(model)
        print(model.name, *describe(model), sep="\n  ")
    print(f"{target} is valid")
