"""`specdec plan`."""

from specdec.cli.models import ModelOptions, check_default_config, is_config
from specdec.cli.options import (
    DEFAULT_CONFIG,
    Adapter,
    Assignments,
    CacheTokens,
    ContextLength,
    Device,
    Drafter,
    MaxSequences,
    Precision,
    Target,
    TensorParallel,
    Threads,
)
from specdec.config import ModelConfig


def plan(
    target: Target = str(DEFAULT_CONFIG),
    drafter: Drafter = None,
    precision: Precision = None,
    adapter: Adapter = None,
    context_length: ContextLength = None,
    cache_tokens: CacheTokens = None,
    max_sequences: MaxSequences = None,
    threads: Threads = None,
    tensor_parallel: TensorParallel = None,
    device: Device = None,
    assignments: Assignments = None,
) -> None:
    """Check a model or a config and estimate its memory, without loading any weights."""
    from specdec.plan.checks import check_model
    from specdec.plan.config_file import check_config_file
    from specdec.plan.defaults import model_settings
    from specdec.plan.memory import describe

    options = ModelOptions(
        assignments,
        drafter=drafter,
        precision=precision,
        adapter=adapter,
        context_length=context_length,
        cache_tokens=cache_tokens,
        max_sequences=max_sequences,
        threads=threads,
        tensor_parallel=tensor_parallel,
        device=device,
    )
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
