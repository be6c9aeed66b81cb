"""`specdec quantize`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from specdec.errors import ConfigError
from specdec.quantize.steps import Step

if TYPE_CHECKING:
    from specdec.quantize.mlwq import Outcome


def quantize(
    model: Annotated[str, Argument(help="A hub id, a folder, or a GGUF file of floats.")],
    output: Annotated[Path, Option(help="A new or empty folder.")],
    bits: Annotated[float, Option(help="The most bits a weight in the layers on average, with the scales.")] = 4.5,
    calibration: Annotated[
        Path | None,
        Option(help="Text or JSON Lines; by default the model writes its own.", exists=True, dir_okay=False),
    ] = None,
    tokens: Annotated[int, Option(min=16, help="How much of that text to use.")] = 16_384,
    skip: Annotated[list[Step] | None, Option(help="A step to leave out, to see what it adds.")] = None,
) -> None:
    """Write a calibrated checkpoint of 4 and 8-bit weights, as compressed-tensors."""
    if not bits > 4:
        raise ConfigError(
            f"--bits {bits:g} leaves no room: the codes take 4 bits, and their scales more. Try 4.25 or 4.5"
        )
    from specdec.quantize import mlwq
    from specdec.quantize.widths import average_bits

    outcomes: list[Outcome] = []

    def report(outcome: "Outcome") -> None:
        if not outcomes:
            print(f"{'layer':>5}  {'matrices':24}{'scheme':16}{'bits':>5}{'error':>8}")
        outcomes.append(outcome)
        layer, product, scheme, error = outcome
        names = " ".join(module.rpartition(".")[2].replace("_proj", "") for module in product.modules)
        print(
            f"{layer:5}  {names:24}{scheme!s:16}{scheme.bits_per_weight(product.inputs):5.2f}{error:8.1%}", flush=True
        )

    steps = [step for step in Step if step not in (skip or ())]
    mlwq.quantize(mlwq.Job(model, bits, output, calibration, tokens, steps), report)
    average = average_bits({outcome.product: outcome.scheme for outcome in outcomes})
    print(f"wrote {output}, with {average:.3f} bits a weight in its layers")
