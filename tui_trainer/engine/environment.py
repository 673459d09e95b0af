"""Where a job runs: on which device and in what precision, among which ranks, and from which seed."""

from typing import NamedTuple

from tui_trainer.engine.compute.hardware import Hardware
from tui_trainer.engine.compute.seeding import Seeder
from tui_trainer.engine.parallel.ranks import Ranks


class Environment(NamedTuple):
    hardware: Hardware
    ranks: Ranks
    seeder: Seeder
