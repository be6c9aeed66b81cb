"""`specdec plan`."""

from specdec.cli.models import check_default_config, is_config, refuse_with_a_config
from specdec.cli.options import DEFAULT_CONFIG, Adapter, Drafter, Precision, Target
from specdec.config import ModelConfig


def plan(
    target: Target = str(DEFAULT_CONFIG),
    drafter: Drafter = None,
    precision: Precision = None,
    adapter: Adapter = None,
) -> None:
    """Check a model or a config and estimate its memory, without loading any weights."""
    from specdec.plan.checks import check_model
    from specdec.plan.config_file import check_config_file
    from specdec.plan.defaults import model_settings
    from specdec.plan.memory import describe

    check_default_config(target, "name a model, such as HuggingFaceTB/SmolLM2-360M-Instruct, or a config")
    if is_config(target):
        refuse_with_a_config(drafter=drafter, precision=precision, adapter=adapter)
        models = check_config_file(target).models
    else:
        settings = model_settings(target, drafter=drafter, precision=precision, adapter=adapter, downloads=False)
        models = [ModelConfig.parse(settings)]
    for model in models:
        check_model(model)
        print(model.name, *describe(model), sep="\n  ")
    print(f"{target} is valid")
