"""Parts for configs, as a user would write them."""

import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

from tests.support.parts import points


class Levelled(Dataset):
    """Every input shows the level."""

    def __init__(self, count=22):
        self.points, self.level = points(count), 0

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        inputs, label = self.points[index]
        return torch.cat([inputs[:3], torch.tensor([float(self.level)])]), label

    def set_level(self, level):
        self.level = level


def showing_level(model, batch, context):
    return {"loss": context.loss(model(batch[0]), batch[1]), "level": batch[0][:, 3].mean()}


class Shrinkable(Dataset):
    def __init__(self):
        self.points, self.kept = points(), list(range(22))

    def __len__(self):
        return len(self.kept)

    def __getitem__(self, index):
        return self.points[self.kept[index]]

    def state_dict(self):
        return {"kept": self.kept}

    def load_state_dict(self, state):
        self.kept = state["kept"]


def drop_easiest(model, dataset, count=4):
    losses = [float(nn.functional.cross_entropy(model(x[None])[0], y)) for x, y in dataset]
    dataset.kept = [index for _, index in sorted(zip(losses, dataset.kept, strict=True))[count:]]
    return {"kept": len(dataset)}


class Positioned(IterableDataset):
    """A stream that goes on from where it was."""

    def __init__(self):
        self.points, self.position = points(), 0

    def __iter__(self):
        while self.position < len(self.points):
            self.position += 1
            yield self.points[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Counter:
    def __init__(self):
        self.calls = 0

    def __call__(self, output):
        self.calls += 1
        return {"calls": self.calls, "drawn": torch.rand(()) + output.mean()}

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def take_notes(run, notes, steps, total, counter):
    notes[run.step] = "seen"
    steps.append(run.step)
    total += run.step
    counter.calls += 1
    return {"notes": len(notes), "steps": len(steps), "total": total, "calls": counter.calls}


def poisoned(model, batch, context, step):
    loss = context.loss(model(batch[0]), batch[1])
    return loss * torch.nan if context.training and context.step == step else loss


def lazy_head():
    return nn.Sequential(nn.LazyLinear(6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 3))


class Heads(nn.Module):
    """Two heads in training, and one in evaluation."""

    def __init__(self):
        super().__init__()
        self.body, self.main, self.side = nn.Linear(4, 8), nn.Linear(8, 3), nn.Linear(8, 3)

    def forward(self, inputs):
        hidden = self.body(inputs).tanh()
        return (self.main(hidden), self.side(hidden)) if self.training else self.main(hidden)


class Reader(nn.Module):
    """Scores the classes after each of the four features."""

    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(1, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, inputs):
        return self.head(self.gru(inputs[..., None])[0])


def output_size(output, target):
    return output.square().mean()


def doubled(samples):
    inputs, labels = torch.utils.data.default_collate(samples)
    return 2 * inputs, labels


class Backwards:
    """A torch sampler that begins one sample later each epoch."""

    def __init__(self, count=22):
        self.count, self.epoch = count, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter((self.epoch - index) % self.count for index in range(self.count))


class Uneven:
    """A batch sampler that draws from the global generator."""

    def __iter__(self):
        return (part.tolist() for part in torch.randperm(22).split([2, 3, 8, 4, 5]))


class Endless(Dataset):
    def __len__(self):
        return 5_000_000_000

    def __getitem__(self, index):
        return torch.tensor([index % 2, index % 3, index % 5, index / 5e9]), index % 3


def send(run, words):
    run.send(*words.split())


class Letters:
    def encode(self, text):
        return ["abc".index(letter) for letter in text]

    def decode(self, ids):
        return "".join("abc"[index] for index in ids)


class Writer(nn.Sequential):
    """A classifier that also writes, as nanoGPT does, and is careless with its mode."""

    def __init__(self, dropout=0.0, batch_norm=False):
        norm = nn.BatchNorm1d(8) if batch_norm else nn.Identity()
        super().__init__(nn.Linear(4, 8), norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3))

    def generate(self, idx, max_new_tokens, do_sample=True):
        for _ in range(max_new_tokens):
            scores = self(nn.functional.one_hot(idx[:, -1], 4).float())
            token = torch.multinomial(scores.softmax(1), 1) if do_sample else scores.argmax(1, keepdim=True)
            idx = torch.cat([idx, token], 1)
        self.train()
        return idx


ODD_TEXT = (
    "</pre><script>x</script>\n```\n# [red]*a*[/] <b>&amp;\n\n[a]: b\n| a |\n|---|\r\x1b[2J\x00\ud800 損失"
)


def say_odd_things(run):
    run.log_sample("../odd \ud800", ODD_TEXT)
    run.log_sample("train/loss", f"step {run.step} " + "long " * 30_000)


class Painter(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 3))

    def picture(self, noise):
        return self(noise).view(-1, 1, 3)
