"""From an `Experiment` to a finished run in its folder. A run and each of its folds take these two steps."""

from collections.abc import Callable
from dataclasses import replace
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

    def save(state: TrainingState) -> None:
        begun = checkpoint.members[: state.member + 1]
        run.write_history(state.history)
        save_checkpoint(replace(checkpoint, members=begun, progress=state.to_progress()), run.checkpoint)

    assert checkpoint.progress
    state = TrainingState.from_progress(checkpoint.progress)
    for member in checkpoint.members[state.member :]:
        monitor.say(_describe(member, experiment.preprocessing.frames, experiment.unit))
        if state.step:
            monitor.say(f"Resuming after step {state.step}")
        if not Trainer(member, experiment, state, monitor, save).run():
            monitor.say(f"A callback has ended the training after epoch {state.history[-1]['epoch']}")
            begun = checkpoint.members[: state.member + 1]
            weighted = any(member.weight for member in begun)
            return begun if weighted else [replace(member, weight=1.0) for member in begun]
        state = state.next_member()
    return checkpoint.members


def _describe(member: Member, frames: int, unit: str) -> str:
    parameters = sum(parameter.numel() for parameter in member.model.parameters())
    line = f"{member.architecture} on {member.streams}: {parameters:,} parameters"
    if get_model_spec(member.architecture).built_in and isinstance(member.model, Model):
        line += f", {count_flops(member.model, frames) / 1e9:.3g} GFLOPs a {unit}"
    return line
