"""Parts for torch_geometric, as its tutorials write them."""

import torch
from torch import nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GCNConv, global_mean_pool


def rings(count=11, node_labels=False):
    generator = torch.Generator().manual_seed(count)
    graphs = []
    for index in range(count):
        nodes = torch.arange(3 + index)
        x = torch.randn(len(nodes), 4, generator=generator)
        y = x[:, :3].argmax(1) if node_labels else torch.tensor([index % 3])
        graphs.append(Data(x=x, edge_index=torch.stack([nodes, nodes.roll(1)]), y=y))
    return graphs


def mixed(count=11):
    return [HeteroData(paper={"x": graph.x}, y=graph.y) for graph in rings(count)]


class TakesTensors(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = GCNConv(4, 3)

    def forward(self, x, edge_index, batch=None):
        return global_mean_pool(self.convolution(x, edge_index), batch)


class TakesTheBatch(TakesTensors):
    def forward(self, batch):
        return super().forward(batch.x, batch.edge_index, batch.batch)
