"""From an `Experiment` to a finished run in its folder. A run and each of its folds take these two steps."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from astm_fast import distributed
from astm_fast.checkpoint import Checkpoint, Member, decode_checkpoint, encode_checkpoint, save_checkpoint
from astm_fast.data.datasets import Data
from astm_fast.models import Model, count_flops
from astm_fast.models.registry import get_model_spec
from astm_fast.training.assembly import assemble
from astm_fast.training.experiment import Experiment
from astm_fast.training.monitor import Monitor
from astm_fast.training.results import finish
from astm_fast.training.resume import resumed_experiment, saved_checkpoint
from astm_fast.training.runs import Run
from astm_fast.training.state import TrainingState
from astm_fast.training.trainer import Trainer


def begin(
    run: Run, data: Data, experiment: Experiment, resume: bool, monitor: Monitor
) -> tuple[Experiment, Checkpoint]:
    """Describe a new run in its folder, or take one up where it stopped."""
    saved = None
    if resume:
        saved = _shared_checkpoint(lambda: saved_checkpoint(run))
        experiment = resumed_experiment(run, data, experiment, saved)
    checkpoint = _shared_checkpoint(lambda: assemble(run, data, experiment, resume, saved, monitor))
    assert checkpoint is not None
    return experiment, checkpoint


def complete(run: Run, experiment: Experiment, checkpoint: Checkpoint, monitor: Monitor) -> None:
    """Train what is left of its members, and then calibrate, save and score it."""
    if checkpoint.progress:
        checkpoint = replace(checkpoint, members=_train_members(run, experiment, checkpoint, monitor))
        distributed.on_main(run.clear_ahead)
    finish(run, experiment, checkpoint)


def _shared_checkpoint(make: Callable[[], Checkpoint | None]) -> Checkpoint | None:
    """Made by the first process, for all. It travels as its file would, since a model need not pickle."""
    if distributed.world_size() == 1:
        return make()

    def make_and_encode() -> tuple[dict[str, Any], dict[str, torch.Tensor]] | None:
        checkpoint = make()
        return encode_checkpoint(checkpoint) if checkpoint else None

    encoded = distributed.on_main(make_and_encode)
    return decode_checkpoint(*encoded) if encoded else None


def _train_members(
    run: Run, experiment: Experiment, checkpoint: Checkpoint, monitor: Monitor
) -> list[Member]:
    """Returns the trained ones: all, unless a callback has ended the run."""
    assert checkpoint.progress
    state, save = TrainingState.from_progress(checkpoint.progress), partial(_save, run, checkpoint)
    for index, member in list(enumerate(checkpoint.members))[state.member :]:
        if index > state.member:
            earlier, state = state.history, _state_ahead(run, member, index)
            state.history[:0] = earlier
            if state.step:
                distributed.on_main(partial(save, state))
        later = [i for i in range(index + 1, len(checkpoint.members)) if not run.ahead(i).exists()]
        if not _trainer(member, experiment, state, monitor, save, later).run():
            monitor.say(f"A callback has ended the training after epoch {state.history[-1]['epoch']}")
            begun = checkpoint.members[: state.member + 1]
            weighted = any(member.weight for member in begun)
            return begun if weighted else [replace(member, weight=1.0) for member in begun]
    return checkpoint.members


def train_ahead(
    run: Run, experiment: Experiment, checkpoint: Checkpoint, index: int, monitor: Monitor, pause: int | None
) -> None:
    """Train one member beside the others, perhaps only to the epoch `pause`. `complete` goes on from there.

    The one whose turn it is saves the run's checkpoint as ever, and each later one a file of its own.
    """

    def save_ahead(state: TrainingState) -> None:
        own = replace(checkpoint, members=[replace(member, weight=1.0)], progress=state.to_progress())
        save_checkpoint(own, run.ahead(index))

    assert checkpoint.progress
    member, state = checkpoint.members[index], TrainingState.from_progress(checkpoint.progress)
    if index == state.member:
        _trainer(member, experiment, state, monitor, partial(_save, run, checkpoint)).run(pause)
    elif index > state.member:
        state = _state_ahead(run, member, index)
        _trainer(member, experiment, state, monitor, save_ahead).run(pause)


def _state_ahead(run: Run, member: Member, index: int) -> TrainingState:
    """How far the member has come before its turn, if at all. It gets the weights that it had then."""
    saved = _shared_checkpoint(lambda: saved_checkpoint(run, run.ahead(index)))
    if not (saved and saved.progress):
        return TrainingState(member=index)
    member.model.load_state_dict(saved.members[0].model.state_dict())
    return TrainingState.from_progress(saved.progress)


def _save(run: Run, checkpoint: Checkpoint, state: TrainingState) -> None:
    begun = checkpoint.members[: state.member + 1]
    run.write_history(state.history)
    save_checkpoint(replace(checkpoint, members=begun, progress=state.to_progress()), run.checkpoint)


def _trainer(
    member: Member,
    experiment: Experiment,
    state: TrainingState,
    monitor: Monitor,
    save: Callable[[TrainingState], None],
    later: Sequence[int] = (),
) -> Trainer:
    """It introduces a member that has steps left."""
    trainer = Trainer(member, experiment, state, monitor, save, later)
    if state.step < trainer.schedule.steps and not monitor.quiet and monitor.fold is None:
        monitor.say(_describe(member, experiment.preprocessing.frames, experiment.unit))
        if state.step:
            monitor.say(f"Going on after step {state.step}")
    return trainer


def _describe(member: Member, frames: int, unit: str) -> str:
    parameters = sum(parameter.numel() for parameter in member.model.parameters())
    line = f"{member.architecture} on {member.streams}: {parameters:,} parameters"
    if get_model_spec(member.architecture).built_in and isinstance(member.model, Model):
        line += f", {count_flops(member.model, frames) / 1e9:.3g} GFLOPs a {unit}"
    return line
