import itertools
import os

import torch
from common import Diary, net, options, samples, schedule
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler

model = trained = net()
dataset, sampler, diary = samples(), None, Diary()
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    trained, sampler = torch.nn.parallel.DistributedDataParallel(model), DistributedSampler(dataset)
loader = DataLoader(dataset, 8, shuffle=sampler is None, sampler=sampler)
batches = itertools.chain.from_iterable(itertools.repeat(loader))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = schedule(optimizer)
try:
    for _ in range(options.steps):
        optimizer.zero_grad()
        for inputs, labels in itertools.islice(batches, 2):
            loss = cross_entropy(trained(inputs), labels) / 2
            loss.backward()
            diary.backward(loss)
        diary.step(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
finally:
    diary.close(model)
if sampler is not None:
    torch.distributed.destroy_process_group()
