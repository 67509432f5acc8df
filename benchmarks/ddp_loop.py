"""PyTorch's DistributedDataParallel at its best on CPUs, on benchmarks.architectures's models.

It runs until it is killed, in an environment that has PyTorch and NumPy, and not this package.
"""

import argparse
import contextlib
import itertools
import os
import tempfile

import numpy as np
import torch
from torch import distributed, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn import functional

from benchmarks.cases import CASES, REPLICAS, VOCABULARY, WIDTH, batches, examples, peer_parser


def _mlp(*units: int, dropout: float = 0.0) -> nn.Module:
    sizes = itertools.pairwise((784, *units))
    hidden = [layer for size in sizes for layer in (nn.Linear(*size), nn.ReLU(inplace=True))]
    return nn.Sequential(*hidden, *[nn.Dropout(dropout)] * bool(dropout), nn.Linear(units[-1], 10))


def _cnn(batch_norm: bool) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, filters in itertools.pairwise((1, 32, 64, 128)):
        layers.append(nn.Conv2d(inputs, filters, 3, padding=1, bias=not batch_norm))
        layers += [nn.BatchNorm2d(filters)] * batch_norm + [nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers[:-1], nn.Flatten(), nn.Linear(7 * 7 * 128, 10))
    return model.to(memory_format=torch.channels_last)


def _transformer(dropout: float = 0.0) -> nn.Module:
    blocks = [
        nn.TransformerEncoderLayer(WIDTH, 4, 512, dropout, batch_first=True) for _ in range(4)
    ]
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))


_MODELS = {
    "mlp": lambda: _mlp(128),
    "mlp_dropout": lambda: _mlp(128, dropout=0.2),
    "transformer_dropout": lambda: _transformer(0.1),
    "cnn": lambda: _cnn(False),
    "cnn_bn": lambda: _cnn(True),
    "transformer": _transformer,
    "mlp_18m": lambda: _mlp(*[2048] * 5),
}


def _train(rank: int, options: argparse.Namespace, rendezvous: str) -> None:
    cpus = np.array_split(sorted(os.sched_getaffinity(0)), REPLICAS)[rank].tolist()
    os.sched_setaffinity(0, cpus)
    torch.set_num_threads(len(cpus))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=REPLICAS)

    case, (x, y) = CASES[options.case], map(torch.from_numpy, examples(options.case))
    x, y = x.permute(0, 3, 1, 2) if x.ndim == 4 else x, y.long()
    each = options.micro_batches // REPLICAS
    is_static = each == 1 and not options.compile  # `no_sync` fails on a static graph.
    model = nn.parallel.DistributedDataParallel(
        _MODELS[options.case](), gradient_as_bucket_view=True, static_graph=is_static
    )
    if options.zero:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, fused=True)
    else:
        optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def loss_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, options.bfloat16):
            return functional.cross_entropy(model(x).flatten(0, -2), y.flatten())

    loss_of = torch.compile(loss_of) if options.compile else loss_of
    for step, batch in enumerate(itertools.cycle(torch.from_numpy(batches(options.case))), 1):
        for index, rows in enumerate(batch.view(REPLICAS, each, -1)[rank], 1):
            with model.no_sync() if index < each else contextlib.nullcontext():
                loss = loss_of(x[rows], y[rows])
                (loss / each if each > 1 else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and step % case.window == 0:
            print(f"step {step}/ loss {loss.item():.4f}", flush=True)


def main() -> None:
    parser = peer_parser(__doc__)
    parser.add_argument("--compile", action="store_true", help="with torch.compile")
    parser.add_argument("--zero", action="store_true", help="with ZeroRedundancyOptimizer")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_train, (parser.parse_args(), f"{folder}/store"), REPLICAS)


if __name__ == "__main__":
    main()
