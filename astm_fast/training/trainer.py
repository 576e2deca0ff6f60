"""The epochs of one member: steps, validation, and the moments at which the run is saved."""

import copy
import time
from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from astm_fast import distributed
from astm_fast.checkpoint import Member
from astm_fast.engines.engine import BATCH_SIZE
from astm_fast.evaluation.scores import map_batches
from astm_fast.nn import synchronize_norms
from astm_fast.training.ensembles import member_seed, member_streams
from astm_fast.training.experiment import Experiment
from astm_fast.training.monitor import Monitor
from astm_fast.training.sampling import BatchLoader
from astm_fast.training.schedule import Schedule
from astm_fast.training.state import TrainingState
from astm_fast.training.step import TrainingStep, autocast

# Reading the losses waits for the device, so a GPU is left to run ahead for this many steps.
_STEPS_BETWEEN_READS = {"cpu": 1, "cuda": 50}
# Short epochs are saved and printed several at a time: about this often in a run, and at least this often.
_REPORTS, _MOST_STEPS_UNREPORTED = 25, 250
# The time left is first printed after this many steps, not counting those that compile kernels.
_STEPS_TO_TIME = 30
# On a CPU, a step of our companions takes about this share of one of the quick preset. It enters the time
# left, and they are saved that much less often.
COMPANION_COST = 0.25
# Far below float32's limit, so that clips other than the few that are tried cannot overflow either.
_LARGEST_LOGIT = 1e12


class Trainer:
    """Trains `member` in place from `state`, which it advances and now and then passes to `save`.

    The time left includes that of the `later` members, which are given by their indices.
    """

    def __init__(
        self,
        member: Member,
        experiment: Experiment,
        state: TrainingState,
        monitor: Monitor,
        save: Callable[[TrainingState], None],
        later: Sequence[int] = (),
    ) -> None:
        self.member, self.experiment, self.state = member, experiment, state
        self.monitor, self.save = monitor, save
        settings = experiment.settings
        self.model = member.model.to(experiment.device)
        self.model.train()
        batcher, items = experiment.items("train", member.streams, augmented=True)
        seed = member_seed(settings.seed, member.name)
        self.loader = BatchLoader(batcher, items, experiment.batch_size, settings.balanced, seed)
        self._validation = experiment.items("val", member.streams, augmented=False)
        self._some_input = batcher(torch.from_numpy(items[:4]))
        self.schedule = Schedule(settings, self.loader.steps_per_epoch)
        if settings.sync_norms:
            synchronize_norms(self.model)
        loss = experiment.training_loss()
        if isinstance(loss, nn.Module):  # it may hold class weights
            loss = copy.deepcopy(loss).to(experiment.device)
        self.step = TrainingStep(
            self.model,
            self.loader,
            [self.schedule.rate(step) for step in range(self.schedule.steps)],
            optimizer=experiment.optimizer or settings.optimizer,
            momentum=settings.momentum,
            loss=loss,
            label_smoothing=settings.label_smoothing,
            dtype=experiment.dtype,
            cuda_graph=settings.cuda_graph,
            average_gradients=True,
            # Each process's gradient is a mean over its own clips.
            share=self.loader.own_size * distributed.world_size() / self.loader.batch_size,
        )
        # An attention mask, say, is infinite by design.
        self._finite_keys = [
            key
            for key, tensor in self.model.state_dict().items()
            if tensor.is_floating_point() and not tensor.isinf().any()
        ]
        self._saved_at = self._clock = time.monotonic()
        companions = settings.companion_models()
        costs = [COMPANION_COST if name in companions else 1 for name in member_streams(settings)]
        self._later_members = len(later)
        # The time that they take, in units of this member's.
        self._later_time = sum(costs[index] for index in later) / costs[state.member]
        self._reports = round(_REPORTS * costs[state.member])
        # The step and the time of the first read, by which the kernels have been compiled.
        self._timed_from: tuple[int, float] | None = None

    def run(self, pause: int | None = None) -> bool:
        """Train to the end, or to the epoch `pause`. Says whether the run goes on; a callback may deny it."""
        if self.state.optimizer:
            self.step.restore(self.state.optimizer)
        else:
            self._start_statistics()
        steps = self.loader.steps_per_epoch
        last = min(pause or self.schedule.epochs, self.schedule.epochs)
        name, state, goes_on = self.member.name, self.state, True
        with (
            closing(self.step),
            self.monitor.curves(name, state.history),
            self.monitor.bar(name, state.step) as advance,
        ):
            for epoch in range(state.step // steps, last):
                self.loader.start_epoch(epoch)
                if self.experiment.optimizer is None:
                    self.step.set_weight_decay(self.schedule.weight_decay(epoch))
                self._train_until((epoch + 1) * steps, advance)
                if not (goes_on := self._finish_epoch(epoch, last)):
                    break
        self.model.cpu().eval()
        return goes_on

    def _start_statistics(self) -> None:
        """Start the norms' running statistics from the first batch's.

        Their initial variance of 1 takes over a hundred steps to fade below a motion channel's, and a small
        data set may not have that many: it would train well and then predict badly.
        """
        norms = [module for module in self.model.modules() if isinstance(module, _BatchNorm)]
        momenta = {norm: norm.momentum for norm in norms if norm.momentum != 0}  # 0 keeps what a norm has
        for norm in momenta:
            norm.momentum = 1.0
        self._seed_generator(0)
        self.loader.prepare(0)
        inputs, _ = self.loader(self.step.counter)
        with torch.no_grad(), autocast(self.experiment.device, self.experiment.dtype):
            self.model(inputs)
        for norm, momentum in momenta.items():
            norm.momentum = momentum

    def _train_until(self, end: int, advance: Callable[[int, int], None]) -> None:
        state, settings = self.state, self.experiment.settings
        while state.step < end:
            stop = min(state.step + _STEPS_BETWEEN_READS[self.experiment.device.type], end)
            for step in range(state.step, stop):
                self._seed_generator(step)
                self.loader.prepare(step)
                self.step()
            self._read_log(stop)
            advance(stop, self.schedule.steps)
            self._announce_time()
            if stop < end and time.monotonic() - self._saved_at >= 60 * settings.checkpoint_minutes:
                self._require_finite()
                self._save()

    def _announce_time(self) -> None:
        self._timed_from = self._timed_from or (self.state.step, time.monotonic())
        if self.state.step - self._timed_from[0] >= _STEPS_TO_TIME:
            self.monitor.announce_time(self._steps_left(), self._seconds_left())

    def _steps_left(self) -> int:
        """In the whole run."""
        return self.schedule.steps * (1 + self._later_members) - self.state.step

    def _seconds_left(self) -> float | None:
        if self._timed_from is None or self._timed_from[0] == self.state.step:
            return None
        step, then = self._timed_from
        steps = self.schedule.steps * (1 + self._later_time) - self.state.step
        return steps * (time.monotonic() - then) / (self.state.step - step)

    def _seed_generator(self, step: int) -> None:
        """Dropout, and whatever else the model draws, then follows from the step alone."""
        device = self.experiment.device
        generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        key = np.random.SeedSequence([self.loader.seed, step, distributed.rank()])
        generator.manual_seed(int(key.generate_state(1)[0]))

    def _read_log(self, stop: int) -> None:
        state = self.state
        own = self.step.log[state.step : stop] * (self.loader.own_size / self.loader.batch_size)
        for loss, top1 in distributed.sum_over_processes(own).tolist():
            state.step += 1
            if not np.isfinite(loss):
                raise self._diverged(f"the loss is {loss}")
            state.loss_sum += loss
            state.top1_sum += top1

    def _finish_epoch(self, epoch: int, last: int) -> bool:
        state, steps, epochs = self.state, self.loader.steps_per_epoch, self.schedule.epochs
        every = max(min(epochs // self._reports, _MOST_STEPS_UNREPORTED // steps), 1)
        # Norms that do not share their statistics have drifted apart, and the first process's get saved.
        distributed.share_buffers(self.model)
        reported = (epoch + 1) % every == 0 or epoch + 1 == last
        if reported:
            self._require_finite()
        row = {
            "member": self.member.name,
            "epoch": epoch + 1,
            "learning_rate": self.schedule.rate(state.step - 1) * self.step.peak_rate,
            "train_loss": state.loss_sum / steps,
            "train_top1": state.top1_sum / steps,
            **self._validate(),
        }
        self._count_time()
        state.history.append(row | {"seconds": round(state.seconds, 3)})
        state.loss_sum = state.top1_sum = state.seconds = 0.0
        self.monitor.plot(state.history[-1])
        if reported:
            self._save()
            self.monitor.epoch(state.history[-1], epochs, self._seconds_left())
        ended = distributed.on_main(lambda: self.monitor.call_back(state.history, epochs))
        if ended and not reported:
            self._require_finite()
            self._save()
        return not ended

    def _validate(self) -> dict[str, float | None]:
        _, items = self._validation
        if not len(items):
            return {"val_loss": None, "val_top1": None}
        device = self.experiment.device
        self.model.eval()
        with torch.no_grad(), autocast(device, self.experiment.dtype):
            loss, top1 = map_batches(self._scores, items, BATCH_SIZE[device.type]).mean(axis=0).tolist()
        self.model.train()
        return {"val_loss": loss, "val_top1": top1}

    def _scores(self, items: Tensor) -> np.ndarray:
        """The loss and the share that is right, (N, 2), of each of these validation clips or windows (N,)."""
        batcher, _ = self._validation
        inputs, labels = batcher.labelled(items)
        logits, labels = self.model(inputs).cpu().double(), labels.cpu()
        scores = torch.stack(
            [F.cross_entropy(logits, labels, reduction="none"), logits.argmax(1) == labels], 1
        )
        return scores.reshape(len(items), 2, -1).mean(2).numpy()

    def _count_time(self) -> None:
        then, self._clock = self._clock, time.monotonic()
        self.state.seconds += self._clock - then

    def _require_finite(self) -> None:
        """A step can have a finite loss and still leave weights that are not finite, or that overflow."""
        weights = self.model.state_dict()
        if not torch.cat([weights[key].flatten() for key in self._finite_keys]).isfinite().all():
            raise self._diverged("the weights are not finite")
        self.model.eval()
        with torch.no_grad():
            logits = self.model(self._some_input.clone())
        self.model.train()
        overflowing = ~(logits.abs() < _LARGEST_LOGIT)  # NaN too
        if distributed.sum_over_processes(overflowing.sum()):
            raise self._diverged("the model's scores overflow")

    def _save(self) -> None:
        self._count_time()
        if distributed.is_main():
            self.state.optimizer = self.step.state()
            self.save(self.state)
        self._saved_at = time.monotonic()

    def _diverged(self, what: str) -> FloatingPointError:
        step = self.state.step
        epoch = (step - 1) // self.loader.steps_per_epoch + 1
        return FloatingPointError(f"{what} at step {step} (epoch {epoch}) of member {self.member.name}")
