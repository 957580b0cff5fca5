"""Local training, by the fastest way that the network and the device allow, and evaluation."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from fedthorn.core.layout import Model
from fedthorn.errors import require
from fedthorn.training.batched.cpu import for_cpu
from fedthorn.training.batched.cuda_graph import CudaGraphTrainer
from fedthorn.training.batched.dense import forward, stackable
from fedthorn.training.batched.graphs import CaptureError
from fedthorn.training.batched.stacked import StackedTrainer
from fedthorn.training.batched.threads import BatchTrainer
from fedthorn.training.job import Job, Recycler, Trained
from fedthorn.training.plain import PlainTrainer

logger = logging.getLogger(__name__)

CPU_EVALUATION_BATCH, GPU_EVALUATION_BATCH = 32, 1024
"""On a CPU, a larger batch's activations would fall out of the cache."""
TRIAL_STEPS = 3
TRIAL_TOLERANCE = 0.02
"""Above rounding, even where it tips a ReLU over, and far below any real difference."""


class Trainer:
    """Runs clients' jobs on one network, which it takes over."""

    def __init__(
        self, network: nn.Module, device: torch.device, precision: str = "float32"
    ) -> None:
        self.network = network.to(device)
        self.device = device
        self._plain = PlainTrainer(self.network, device, precision)
        self.layout = self._plain.layout
        self._recycler = Recycler()
        self._dense = stackable(network)
        self._stacks = self._dense and precision == "float32"
        self.fast: BatchTrainer | None = None
        """The way to train many clients at once, if there is one. A GPU's first jobs settle it."""
        self._settled = device.type != "cuda"
        if device.type == "cpu":
            self.fast = for_cpu(self._plain, self._stacks)

    def train(self, model: Model, jobs: Sequence[Job]) -> Trained:
        """Run each job from the global `model`."""
        for job in jobs:
            _check_loss(job)
        with _repeatable():
            try:
                if jobs and not self._settled:
                    return self._train_first_on_gpu(model, jobs)
                if self.fast:
                    return self._train_fast(self.fast, model, jobs)
            except CaptureError as error:
                logger.warning("Clients train one at a time: %s.", error)
                self.fast = None
            return self.train_plainly(model, jobs)

    def train_plainly(self, model: Model, jobs: Sequence[Job]) -> Trained:
        """The same, one step of one client at a time."""
        trained = Trained.empty(len(jobs), self.layout, model, self.device)
        self._plain.train(model, jobs, range(len(jobs)), trained)
        return trained

    @torch.no_grad()
    def predict(self, model: Model, x: Tensor) -> Tensor:
        """Each row's class or, from a network with one output, its value."""
        if self._dense:
            scores = forward([model[layer.name].to(x.device) for layer in self.layout.layers], x)
        else:
            self.network.load_state_dict(model)
            self.network.eval()
            batches = x.split(CPU_EVALUATION_BATCH if x.is_cpu else GPU_EVALUATION_BATCH)
            scores = torch.cat([self.network(batch).reshape(len(batch), -1) for batch in batches])
        return scores.argmax(1) if scores.size(1) > 1 else scores[:, 0]

    def accuracy(self, model: Model, x: Tensor, y: Tensor) -> float:
        return int((self.predict(model, x) == y).sum()) / len(y)

    def _train_first_on_gpu(self, model: Model, jobs: Sequence[Job]) -> Trained:
        self._settled = True
        torch.cuda.empty_cache()  # Nothing else returns the memory of earlier runs' graphs.
        fast: StackedTrainer | CudaGraphTrainer
        if self._stacks:
            fast = StackedTrainer(self.layout, self.device)
        else:
            self._put_channels_last(jobs[0].x[:2])
            fast = CudaGraphTrainer(self._plain, jobs[0])
        trained = self._train_fast(fast, model, jobs)
        self._check(fast, model, jobs[0])
        self.fast = fast
        return trained

    def _train_fast(self, fast: BatchTrainer, model: Model, jobs: Sequence[Job]) -> Trained:
        # A lone job is an attack's or a server's own, and its caller holds the round's updates.
        recycler = self._recycler if len(jobs) > 1 else None
        trained = Trained.empty(len(jobs), self.layout, model, self.device, recycler)
        alike = defaultdict(list)
        for row in sorted(range(len(jobs)), key=lambda row: -jobs[row].steps):
            alike[jobs[row].recipe.step_rule, jobs[row].recipe.learning_rate].append(row)
        for rows in alike.values():
            fast.train(model, [jobs[row] for row in rows], rows, trained)
        return trained

    def _check(self, fast: StackedTrainer | CudaGraphTrainer, model: Model, job: Job) -> None:
        """Compare a few replayed steps with plain ones: a graph leaves out whatever Python does."""
        rows = torch.arange(fast.feed.width) % len(job.y)
        recipe = replace(job.recipe, local_epochs=TRIAL_STEPS)
        trial = replace(job, x=job.x[rows], y=job.y[rows], recipe=recipe)
        plain = self.train_plainly(model, [trial]).values
        error = (self._train_fast(fast, model, [trial]).values - plain).norm() / plain.norm()
        if plain.isfinite().all() and plain.any() and not error <= TRIAL_TOLERANCE:
            raise CaptureError(f"replayed steps differ from plain ones by {error:.0%}")

    @torch.no_grad()
    def _put_channels_last(self, x: Tensor) -> None:
        """The order that cuDNN computes in. A network that calls `view` may not take it."""
        try:
            self.network.to(memory_format=torch.channels_last).eval()(x)
        except RuntimeError:
            for array in (*self.network.parameters(), *self.network.buffers()):
                array.data = array.data.clone(memory_format=torch.contiguous_format)
        self._plain = PlainTrainer(self.network, self.device, self._plain.precision)


def _check_loss(job: Job) -> None:
    labels, loss = "class numbers", "cross-entropy"
    if job.y.is_floating_point():
        labels, loss = "real targets", "mse"
    require(job.recipe.loss == loss, f"{labels} need the loss {loss}, not {job.recipe.loss}")


@contextmanager
def _repeatable() -> Iterator[None]:
    """Keep cuDNN to kernels that sum in a fixed order, so that a resumed run is the same run."""
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before
