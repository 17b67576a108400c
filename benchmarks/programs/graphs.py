"""Graph networks from PyTorch Geometric, on random graphs.

Importing that library can start CUDA, so each run imports it after the fork.
"""

import torch
from torch.nn.functional import cross_entropy

from benchmarks.programs.program import Setup, Step, adamw, training


def gcn_whole_graph(setup: Setup) -> Step:
    from torch_geometric.nn import GCN

    nodes = setup.size(170_000, 50)
    features, labels = setup.floats(nodes, 128), setup.integers(40, nodes)
    edges = setup.integers(nodes, 2, 7 * nodes)
    model = GCN(128, 256, num_layers=3, out_channels=40, dropout=0.5)
    return training(
        lambda: cross_entropy(model(features, edges), labels), adamw(model.parameters())
    )


def sage_sampled(setup: Setup) -> Step:
    """Each step trains on a sample of a large graph, and no two samples have the same size."""
    from torch_geometric.nn import GraphSAGE

    features, seeds = setup.floats(setup.size(2_000_000, 100), 100), setup.size(1024)
    model = GraphSAGE(100, 256, num_layers=3, out_channels=47)

    def loss() -> torch.Tensor:
        nodes = setup.shapes.randint(80 * seeds, 160 * seeds)
        edges = setup.integers(nodes, 2, setup.shapes.randint(3 * nodes, 5 * nodes))
        scores = model(features[setup.integers(len(features), nodes)], edges)
        return cross_entropy(scores[:seeds], setup.integers(47, seeds))

    return training(loss, adamw(model.parameters()))


def gat_small_graphs(setup: Setup) -> Step:
    """Classifies batches of small graphs, as for molecules."""
    from torch_geometric.nn import GAT, global_mean_pool

    graphs = setup.size(2048)
    model = GAT(64, 256, num_layers=4, out_channels=10, heads=8)

    def loss() -> torch.Tensor:
        nodes = sum(setup.shapes.randint(10, 50) for _ in range(graphs))
        owners = setup.integers(graphs, nodes).sort().values
        outputs = model(setup.floats(nodes, 64), setup.integers(nodes, 2, 3 * nodes))
        return cross_entropy(global_mean_pool(outputs, owners, graphs), setup.integers(10, graphs))

    return training(loss, adamw(model.parameters()))
