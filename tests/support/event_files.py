"""TensorBoard folders, written by torch's own writer."""

from pathlib import Path

from torch.utils.tensorboard import SummaryWriter


def write_scalars(folder, curves, **options):
    """`curves` has a dict of values by step for each tag. Returns the new file, which sorts last."""
    folder = Path(folder)
    before = set(folder.glob("*tfevents*"))
    with SummaryWriter(folder, **options) as writer:
        for tag, values in curves.items():
            for step, value in values.items():
                writer.add_scalar(tag, value, step, walltime=1000.0 + step)
    (file,) = set(folder.glob("*tfevents*")) - before
    return file.rename(folder / f"events.out.tfevents.{len(before):04d}")
