"""Each row of the batch is a chain to itself."""

import math

import torch

from torchbvm.numerics.isolation import borrowed_generator
from torchbvm.samplers.batched_chains import BatchedChains

CENTRES = torch.tensor([0.0, 100.0, 200.0], dtype=torch.float64)
SPREADS = torch.tensor([1.0, 0.25, 0.6], dtype=torch.float64)


def draws(spreads, steps):
    """A chain on each of three normal densities."""

    def forces(z, wanted=None):
        scaled = (z - CENTRES[:, None, None]) / spreads[:, None, None]
        energy = (0.5 * scaled.square().sum(-1)).masked_fill(scaled.isnan().any(-1), math.inf)
        return energy, (scaled / spreads[:, None, None]).nan_to_num()

    with borrowed_generator(0, torch.device("cpu")):
        chains = BatchedChains(forces, 0.4)
        chains.restart(CENTRES[:, None, None].repeat(1, 1, 2))
        chains.tune(100, 0.8, chains.advance)
        chains.restart(chains.draws()[:, :, -1])
        chains.advance(steps)
    return chains.draws()[:, 0]


def test_each_chain_finds_its_own_step_size():
    z = (draws(SPREADS, 1500) - CENTRES[:, None, None]) / SPREADS[:, None, None]
    # Each chain has 3,000 numbers, worth at least a quarter as many independent ones.
    assert z.mean((1, 2)).abs().max() < 4.5 * math.sqrt(1 / 750)
    assert (z.square().mean((1, 2)) - 1).abs().max() < 4.5 * math.sqrt(2 / 750)
    moved = (z.diff(dim=1) != 0).double().mean((1, 2))
    assert ((moved > 0.65) & (moved < 0.95)).all()


def test_a_chain_that_always_fails_leaves_the_others_alone():
    broken = draws(torch.tensor([1.0, math.nan, 0.6], dtype=torch.float64), 5)
    assert broken[[0, 2]].equal(draws(SPREADS, 5)[[0, 2]])
    assert (broken[1] == 100).all()
