"""Trains any network on a GPU: copies of it replay their captured step on parallel streams."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from fedthorn.core.layout import Model
from fedthorn.core.seeds import torch_seeded
from fedthorn.training.batched.feed import BatchBuffers
from fedthorn.training.batched.graphs import CaptureError, GraphStream
from fedthorn.training.job import Job, Trained
from fedthorn.training.plain import PlainTrainer
from fedthorn.training.recipe import Recipe

MOST_REPLICAS = 16
MEMORY_SHARE = 0.5
"""The share of the device's free memory that replicas may take."""
STEPS_PER_TURN = 4
"""The host feeds replicas in turns, so that none stands idle while another's queue is filled."""


class CudaGraphTrainer:
    """A job's result does not depend on its replica, nor on how many replicas there are."""

    def __init__(self, plain_trainer: PlainTrainer, example: Job) -> None:
        if any(
            isinstance(part, nn.RNNBase) and part.dropout
            for part in plain_trainer.network.modules()
        ):
            raise CaptureError("streams would share the state of cuDNN's dropout")
        self.plain_trainer = plain_trainer
        self.feed = BatchBuffers(plain_trainer.device)
        self.start = {
            name: array.clone() for name, array in plain_trainer.network.state_dict().items()
        }
        self.pads = treats_rows_apart(plain_trainer.network, example.x)
        self.most = self._affordable(example)
        self._replicas: list[GraphReplica] = []

    def train(self, model: Model, jobs: Sequence[Job], rows: Sequence[int], into: Trained) -> None:
        """Write the results of `jobs`, which share a batch size, to those `rows` of `into`."""
        for name, array in self.start.items():
            array.copy_(model[name])
        positions = self.feed.load(jobs)
        count = min(self.most, len(jobs))
        self._replicas += [GraphReplica(self) for _ in range(len(self._replicas), count)]

        queues: list[list[tuple[Job, int, int]]] = [[] for _ in range(count)]
        for entry in zip(jobs, positions, rows, strict=True):
            min(queues, key=lambda queue: sum(job.steps for job, _, _ in queue)).append(entry)
        working = {
            replica.stream: replica.work(self, queue, into)
            for replica, queue in zip(self._replicas, queues, strict=False)
        }
        streams = list(working)
        for stream in streams:
            stream.fork(self.feed.version)
        try:
            while working:
                for stream, turns in list(working.items()):
                    with stream.current():
                        if not next(turns, False):
                            del working[stream]
        finally:
            for stream in streams:
                stream.join()

    def _affordable(self, example: Job) -> int:
        device = self.plain_trainer.device
        before = torch.cuda.memory_allocated(device)
        rows = torch.arange(min(example.recipe.batch_size, 2 * len(example.y))) % len(example.y)
        with torch_seeded(0, device):
            scores = self.plain_trainer.network.train()(example.x[rows])
        activations = torch.cuda.memory_allocated(device) - before
        del scores
        weights = sum(array.nbytes for array in self.start.values())
        # Backward doubles the activations, and the warm-up's memory is apart from the graph's.
        need = 4 * activations + 6 * weights
        return max(
            1, min(MOST_REPLICAS, int(MEMORY_SHARE * torch.cuda.mem_get_info(device)[0] / need))
        )


class GraphReplica:
    """One copy of the network, with its own stream."""

    def __init__(self, replicas: CudaGraphTrainer) -> None:
        like = replicas.plain_trainer
        # Moving the copy, even to where it is, packs a recurrent layer's weights for cuDNN again.
        network = copy.deepcopy(like.network).to(like.device).train()
        self.plain_trainer = PlainTrainer(network, like.device, like.precision)
        self.stream = GraphStream(like.device)
        self.position = torch.zeros(1, dtype=torch.long, device=like.device)
        self.result = Trained.empty(1, like.layout, replicas.start, like.device)

    def work(
        self, replicas: CudaGraphTrainer, queue: Sequence[tuple[Job, int, int]], into: Trained
    ) -> Iterator[bool]:
        """Queue the jobs' work on the current stream, pausing after each turn."""
        width = replicas.feed.width
        for job, position, row in queue:
            self.stream.generator.manual_seed(job.seed)
            self.position.fill_(position)
            self.plain_trainer.begin(job)
            self.stream.run("load", partial(self.plain_trainer.load, replicas.start))
            freezing = job.frozen is not None
            key = (job.recipe.step_rule, freezing)
            step = partial(self._step, replicas.feed, job.recipe, freezing)
            sizes = [min(width, left) for left in range(len(job.y), 0, -width)]
            # Of the losses, only cross-entropy leaves padded rows out.
            pads = replicas.pads and job.recipe.loss == "cross-entropy"
            for number, size in enumerate(sizes * job.recipe.local_epochs, start=1):
                if size == width or pads:
                    self.stream.run(key, step)
                else:
                    step(size)
                if number % STEPS_PER_TURN == 0:
                    yield True
            self.stream.run(
                "store", partial(self.plain_trainer.store, replicas.start, self.result, 0)
            )
            into.values[row] = self.result.values[0]
            for name, stack in into.buffers.items():
                stack[row] = self.result.buffers[name][0]

    def _step(
        self, feed: BatchBuffers, recipe: Recipe, freezing: bool, size: int | None = None
    ) -> None:
        x, y = feed.next(self.position)
        self.plain_trainer.step(x[0, :size], y[0, :size].squeeze(1), recipe, freezing)


@torch.no_grad()
def treats_rows_apart(network: nn.Module, x: Tensor) -> bool:
    """Whether padding a batch changes neither the other rows' scores nor the network's state.

    If it does, as with BatchNorm, short batches run outside the graph at their true size.
    """
    network = copy.deepcopy(network).to(x.device).train()
    before = [buffer.clone() for buffer in network.buffers()]
    scores = []
    for last in (x[:1], torch.zeros_like(x[:1])):
        with torch_seeded(0, x.device):
            scores.append(network(torch.cat([x[:1], x[-1:], last]))[:2])
    return torch.equal(*scores) and all(map(torch.equal, before, network.buffers()))
