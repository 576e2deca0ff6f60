"""The epochs of one member: steps, validation, and the moments at which the run is saved."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from astm_fast.checkpoint import Member
from astm_fast.nn import synchronize_norms
from astm_fast.training import distributed
from astm_fast.training.evaluation import in_order, score_model
from astm_fast.training.members import member_seed, member_streams
from astm_fast.training.metrics import accuracy, cross_entropy
from astm_fast.training.monitor import Monitor
from astm_fast.training.recipes import Schedule
from astm_fast.training.sampling import Feed
from astm_fast.training.step import TrainingStep, autocast
from astm_fast.training.task import Task

# Reading the losses waits for the device, so a GPU is left to run ahead for this many steps.
_STEPS_BETWEEN_READS = {"cpu": 1, "cuda": 50}
# Short epochs are saved and printed several at a time: about this often in a run, and at least this often.
_REPORTS, _MOST_STEPS_UNREPORTED = 25, 250
# The time left is first printed after this many steps, not counting those that compile kernels.
_STEPS_TO_TIME = 30


@dataclass
class Position:
    """The steps that a member has taken, the sums over its current epoch, and the whole run's metrics."""

    history: list[dict[str, Any]] = field(default_factory=list)
    step: int = 0
    loss: float = 0.0
    top1: float = 0.0
    seconds: float = 0.0


class MemberLoop:
    """Trains `member` in place from `position`. `save` gets the position and the optimiser's state.

    Nothing random has a state: order, augmentation and dropout follow from the seed and the step. So the
    weights, the optimiser's state and the step are enough to go on exactly as an unbroken run would.
    """

    def __init__(
        self,
        member: Member,
        task: Task,
        position: Position,
        monitor: Monitor,
        save: Callable[[dict[str, Any], dict[str, Tensor]], None],
    ) -> None:
        self.member, self.task, self.position, self.monitor, self.save = member, task, position, monitor, save
        settings = task.settings
        self.model = member.model.to(task.device).train()
        batcher = task.batcher(member.streams, augmented=True)
        seed = member_seed(settings.seed, member.name)
        self.feed = Feed(batcher, task.splits["train"], task.batch_size, settings.balanced, seed)
        self.validation_batcher = task.batcher(member.streams, augmented=False)
        self.schedule = Schedule(settings, self.feed.steps_per_epoch)
        if settings.sync_norms:
            synchronize_norms(self.model)
        self.step = TrainingStep(
            self.model,
            self.feed,
            [self.schedule.rate(step) for step in range(self.schedule.steps)],
            optimizer=settings.optimizer,
            momentum=settings.momentum,
            label_smoothing=settings.label_smoothing,
            dtype=task.dtype,
            cuda_graph=settings.cuda_graph,
            average_gradients=True,
            # Each process's gradient is a mean over its own clips.
            share=self.feed.own_size * distributed.world_size() / self.feed.batch_size,
        )
        self._saved_at = self._clock = time.monotonic()
        names = list(member_streams(settings))
        self._later_members = len(names) - 1 - names.index(member.name)
        # The step and the time of the first read, by which the kernels have been compiled.
        self._timed_from: tuple[int, float] | None = None

    def run(self, state: dict[str, Tensor] | None = None) -> None:
        if state:
            self.step.restore(state)
        else:
            self._start_statistics()
        steps = self.feed.steps_per_epoch
        name, position = self.member.name, self.position
        with (
            closing(self.step),
            self.monitor.curves(name, position.history),
            self.monitor.bar(name, position.step) as advance,
        ):
            for epoch in range(position.step // steps, self.schedule.epochs):
                self.feed.start_epoch(epoch)
                self.step.set_weight_decay(self.schedule.weight_decay(epoch))
                self._train_until((epoch + 1) * steps, advance)
                self._finish_epoch(epoch)
        self.model.cpu().eval()

    def _start_statistics(self) -> None:
        """Start the norms' running statistics from the first batch's.

        Their initial variance of 1 takes over a hundred steps to fade below a motion channel's, and a small
        data set may not have that many: it would train well and then predict badly.
        """
        momenta = {norm: norm.momentum for norm in self.model.modules() if isinstance(norm, nn.BatchNorm1d)}
        for norm in momenta:
            norm.momentum = 1.0
        self.feed.prepare(0)
        inputs, _ = self.feed(self.step.counter)
        with torch.no_grad(), autocast(self.task.device, self.task.dtype):
            self.model(inputs)
        for norm, momentum in momenta.items():
            norm.momentum = momentum

    def _train_until(self, end: int, advance: Callable[[int, int], None]) -> None:
        position, settings = self.position, self.task.settings
        while position.step < end:
            stop = min(position.step + _STEPS_BETWEEN_READS[self.task.device.type], end)
            for step in range(position.step, stop):
                if settings.drop_out:
                    self._seed_dropout(step)
                self.feed.prepare(step)
                self.step()
            self._read_log(stop)
            advance(stop, self.schedule.steps)
            self._announce_time()
            if stop < end and time.monotonic() - self._saved_at >= 60 * settings.checkpoint_minutes:
                self._require_finite()
                self._save()

    def _announce_time(self) -> None:
        self._timed_from = self._timed_from or (self.position.step, time.monotonic())
        if self.position.step - self._timed_from[0] >= _STEPS_TO_TIME:
            self.monitor.announce_time(self._steps_left(), self._seconds_left())

    def _steps_left(self) -> int:
        """In the whole run."""
        return self.schedule.steps * (1 + self._later_members) - self.position.step

    def _seconds_left(self) -> float | None:
        if self._timed_from is None or self._timed_from[0] == self.position.step:
            return None
        step, then = self._timed_from
        return self._steps_left() * (time.monotonic() - then) / (self.position.step - step)

    def _seed_dropout(self, step: int) -> None:
        device = self.task.device
        generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        key = np.random.SeedSequence([self.feed.seed, step, distributed.rank()])
        generator.manual_seed(int(key.generate_state(1)[0]))

    def _read_log(self, stop: int) -> None:
        position = self.position
        own = self.step.log[position.step : stop] * (self.feed.own_size / self.feed.batch_size)
        for loss, top1 in distributed.sum_over_processes(own).tolist():
            position.step += 1
            if not np.isfinite(loss):
                raise self._diverged(f"the loss is {loss}")
            position.loss += loss
            position.top1 += top1

    def _finish_epoch(self, epoch: int) -> None:
        position, steps, epochs = self.position, self.feed.steps_per_epoch, self.schedule.epochs
        every = max(min(epochs // _REPORTS, _MOST_STEPS_UNREPORTED // steps), 1)
        reported = (epoch + 1) % every == 0 or epoch + 1 == epochs
        if reported:
            self._require_finite()
        row = {
            "member": self.member.name,
            "epoch": epoch + 1,
            "learning_rate": self.schedule.rate(position.step - 1),
            "train_loss": position.loss / steps,
            "train_top1": position.top1 / steps,
            **self._validate(),
        }
        self._count_time()
        position.history.append(row | {"seconds": round(position.seconds, 3)})
        position.loss = position.top1 = position.seconds = 0.0
        self.monitor.plot(position.history[-1])
        if reported:
            self._save()
            self.monitor.epoch(position.history[-1], epochs, self._seconds_left())

    def _validate(self) -> dict[str, float | None]:
        store, clips = self.task.store, self.task.splits["val"]
        if not len(clips):
            return {"val_loss": None, "val_top1": None}
        if not self.task.settings.sync_norms:
            distributed.share_buffers(self.model)
        with autocast(self.task.device, self.task.dtype):
            by_id = score_model(self.model.eval(), self.validation_batcher, clips)
        self.model.train()
        logits, labels = in_order(by_id, [store.ids[i] for i in clips]), store.labels[clips]
        return {"val_loss": cross_entropy(logits, labels), "val_top1": accuracy(logits, labels)["top1"]}

    def _count_time(self) -> None:
        then, self._clock = self._clock, time.monotonic()
        self.position.seconds += self._clock - then

    def _require_finite(self) -> None:
        """A step can have a finite loss and still leave weights that are not finite, or that overflow."""
        tensors = [tensor for tensor in self.model.state_dict().values() if tensor.is_floating_point()]
        if not torch.cat([tensor.flatten() for tensor in tensors]).isfinite().all():
            raise self._diverged("the weights are not finite")
        with torch.no_grad():
            logits = self.model.eval()(
                self.validation_batcher(torch.from_numpy(self.task.splits["train"][:4]))
            )
        self.model.train()
        # Far below float32's limit, so that other clips cannot overflow either.
        if distributed.sum_over_processes((~(logits.abs() < 1e12)).sum()):
            raise self._diverged("the model's scores overflow")

    def _save(self) -> None:
        self._count_time()
        if distributed.is_main():
            self.save(asdict(self.position), self.step.state())
        self._saved_at = time.monotonic()

    def _diverged(self, what: str) -> FloatingPointError:
        step = self.position.step
        epoch = (step - 1) // self.feed.steps_per_epoch + 1
        return FloatingPointError(f"{what} at step {step} (epoch {epoch}) of member {self.member.name}")
