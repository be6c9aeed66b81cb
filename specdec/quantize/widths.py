"""MLWQ's first step: a scheme for each product, within a budget of bits."""

from collections.abc import Mapping

import torch
from torch import Tensor

from specdec.checkpoints.tensors import TensorSource
from specdec.errors import ConfigError
from specdec.quantize.grids import Scheme, by_channel, find_grid, schemes_for
from specdec.quantize.layers import LayerRunner, Product
from specdec.quantize.salience import limit_outliers

_SAMPLED_ROWS = 128
_PROBE = Scheme(4, 32, False)  # what `LayerRunner` rounds to

Losses = dict[Scheme, float]  # the cheapest scheme first


def measure_losses(
    runner: LayerRunner, source: TensorSource, index: int, hidden: Tensor
) -> tuple[dict[Product, Losses], Tensor]:
    """For each product of a layer, how far each scheme moves the layer's output. Also returns that output."""
    squares: dict[Product, Tensor] = {}

    def watch(product: Product, rows: Tensor) -> None:
        squares[product] = limit_outliers(rows).square().sum(0) + squares.get(product, 0)

    exact = runner.run(index, hidden, watch)
    losses = {}
    for product, importance in squares.items():
        moves = (runner.run(index, hidden, rounded=product) - exact).square().sum(-1)
        probed_loss = float((moves / exact.square().sum(-1)).nan_to_num().mean())
        # The loss grows with the matrix's own squared error, so one run prices every scheme.
        rows = product.read(source)[:: max(1, product.outputs // _SAMPLED_ROWS)].to(hidden.device)
        errors = {scheme: _error(rows, scheme, importance) for scheme in schemes_for(product.inputs)}
        probed_error = errors.get(_PROBE, max(errors.values())) or 1
        losses[product] = {scheme: probed_loss * error / probed_error for scheme, error in errors.items()}
    return losses, exact


def choose_schemes(losses: Mapping[Product, Losses], bits: float) -> dict[Product, Scheme]:
    """From the cheapest schemes up, buys whichever change that it can still afford saves the most for each bit."""
    chosen = {product: next(iter(options)) for product, options in losses.items()}
    if average_bits(chosen) > bits:
        raise ConfigError(f"with its scales this model needs at least {average_bits(chosen) + 0.005:.2f} bits a weight")
    spare = sum(bits * _size(product) - _cost(product, scheme) for product, scheme in chosen.items())
    while True:
        offers = []
        for product, current in chosen.items():
            for scheme, loss in losses[product].items():
                price = _cost(product, scheme) - _cost(product, current)
                saving = losses[product][current] - loss
                if 0 < price <= spare and saving > 0:
                    offers.append((saving / price, price, product, scheme))
        if not offers:
            return chosen
        _, price, product, scheme = max(offers, key=lambda offer: offer[0])
        chosen[product] = scheme
        spare -= price


def even_schemes(products: list[Product], bits: float) -> dict[Product, Scheme]:
    """Without this step: each product's dearest scheme within the budget."""
    chosen: dict[Product, Scheme] = {}
    for product in products:
        losses: Losses = {scheme: -_cost(product, scheme) for scheme in schemes_for(product.inputs)}
        chosen |= choose_schemes({product: losses}, bits)
    return chosen


def average_bits(schemes: Mapping[Product, Scheme]) -> float:
    return sum(_cost(product, scheme) for product, scheme in schemes.items()) / sum(map(_size, schemes))


def _size(product: Product) -> int:
    return product.outputs * product.inputs


def _cost(product: Product, scheme: Scheme) -> int:
    return round(_size(product) * scheme.bits_per_weight(product.inputs))


def _error(rows: Tensor, scheme: Scheme, importance: Tensor) -> float:
    grid = by_channel(find_grid(rows, scheme, torch.bfloat16, None), rows.shape[1])
    return float(((grid.values(grid.codes(rows)) - rows).square() * importance).sum())
