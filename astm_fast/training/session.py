"""`train`: from data and settings to a finished run, or on from where a run stopped."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from astm_fast import distributed
from astm_fast.checkpoint import (
    Checkpoint,
    Member,
    decode_checkpoint,
    encode_checkpoint,
    save_checkpoint,
)
from astm_fast.data.datasets import Data
from astm_fast.devices import choose_device
from astm_fast.models import Model, count_flops
from astm_fast.models.registry import get_model_spec
from astm_fast.training.assembly import assemble, new_settings
from astm_fast.training.config import checked, merged, read_config
from astm_fast.training.custom import custom_parts, require_custom_parts
from astm_fast.training.experiment import Experiment
from astm_fast.training.monitor import Monitor
from astm_fast.training.optimizers import OptimizerFactory
from astm_fast.training.results import finish
from astm_fast.training.resume import resumed_experiment, resumed_settings, saved_checkpoint
from astm_fast.training.runs import Run
from astm_fast.training.setup import set_up_experiment
from astm_fast.training.state import TrainingState
from astm_fast.training.step import Loss
from astm_fast.training.trainer import Trainer


def train(
    data: Data | None = None,
    out: str | os.PathLike[str] = "run",
    *,
    config: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    loss: str | Loss | None = None,
    optimizer: str | OptimizerFactory | None = None,
    **settings: Any,
) -> Run:
    """Train a model or an ensemble, and score the result.

    Args:
        data: a folder, a file or a store of labelled clips or annotated recordings, or a `ClipStore`.
        out: the run's folder.
        config: a YAML file of settings.
        resume: go on from the last checkpoint in `out`, with that run's settings and data. If there is no
            run, start one. A loss or optimiser of your own must be given again.
        overwrite: replace the run in `out`, once the new one has finished.
        quiet: print nothing.
        loss: a function or module from float32 logits (N, classes) and labels (N,) to their mean loss.
            For recordings they are (N, classes, T) and (N, T).
        optimizer: "adamw", "sgd", or a function from the model to a `torch.optim.Optimizer`. The schedule
            scales the rates that it starts with.
        **settings: fields of `Settings`, which go on top of `config`.
    """
    if resume and overwrite:
        raise ValueError("choose one of --resume and --overwrite")
    custom = custom_parts(loss, optimizer)
    settings |= {"loss": loss, "optimizer": optimizer} | dict.fromkeys(custom, "custom")
    given = merged(read_config(config) if config else {}, checked(settings))
    folder = Run(out)
    started = resume and folder.latest().started()
    device = choose_device(given.get("device", folder.latest().settings().device if started else None))
    with ExitStack() as stack:
        stack.enter_context(distributed.process_group(device))
        stack.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
        stack.enter_context(torch.enable_grad())

        # Only the first process touches the run's folder, and it replaces nothing until all is checked.
        distributed.on_main(lambda: stack.enter_context(folder.locked()))
        resume = distributed.on_main(lambda: resume and folder.latest().started())
        if data is None and not resume:
            raise ValueError("name the data to train on; only a run that is being resumed knows its own")
        run = distributed.on_main(lambda: _working_run(folder, resume, overwrite))
        main = distributed.is_main()
        monitor = Monitor(run.tensorboard if main else None, quiet or not main)
        data = distributed.on_main(run.source) if data is None else data
        if resume:
            chosen = distributed.on_main(lambda: resumed_settings(run, given))
        else:
            chosen = distributed.on_main(lambda: new_settings(folder, given))
        require_custom_parts(chosen, custom)
        inherited_frames = not resume and "init" in given and "frames" not in given
        experiment = replace(set_up_experiment(data, chosen, device, monitor, inherited_frames), **custom)
        saved = None
        if resume:
            saved = _shared_checkpoint(lambda: saved_checkpoint(run))
            experiment = resumed_experiment(run, data, experiment, saved)
        checkpoint = _shared_checkpoint(lambda: assemble(run, data, experiment, resume, saved, monitor))
        assert checkpoint is not None
        try:
            _train_members(run, experiment, checkpoint, monitor)
        except FloatingPointError as error:
            raise FloatingPointError(
                f"{error}; {_kept(folder, run)}. A lower learning_rate usually helps"
            ) from None
        finish(run, experiment, checkpoint)
        if run.path != folder.path:
            distributed.on_main(folder.adopt_replacement)
    return folder


def _shared_checkpoint(make: Callable[[], Checkpoint | None]) -> Checkpoint | None:
    """Made by the first process, for all. It travels as its file would, since a model need not pickle."""
    if distributed.world_size() == 1:
        return make()

    def make_and_encode() -> tuple[dict[str, Any], dict[str, torch.Tensor]] | None:
        checkpoint = make()
        return encode_checkpoint(checkpoint) if checkpoint else None

    encoded = distributed.on_main(make_and_encode)
    return decode_checkpoint(*encoded) if encoded else None


def _working_run(folder: Run, resume: bool, overwrite: bool) -> Run:
    if resume:
        return folder.latest()
    if overwrite and folder.has_weights():
        return folder.replacement()
    folder.require_free()
    return folder


def _kept(folder: Run, run: Run) -> str:
    if run.path != folder.path:
        return "the earlier run is kept"
    return "the last good checkpoint is kept" if run.checkpoint.exists() else "nothing was saved"


def _train_members(run: Run, experiment: Experiment, checkpoint: Checkpoint, monitor: Monitor) -> None:
    if checkpoint.progress is None:
        return

    def save(state: TrainingState) -> None:
        begun = checkpoint.members[: state.member + 1]
        run.write_history(state.history)
        save_checkpoint(replace(checkpoint, members=begun, progress=state.to_progress()), run.checkpoint)

    state = TrainingState.from_progress(checkpoint.progress)
    for member in checkpoint.members[state.member :]:
        monitor.say(_describe(member, experiment.preprocessing.frames, experiment.unit))
        if state.step:
            monitor.say(f"Resuming after step {state.step}")
        Trainer(member, experiment, state, monitor, save).run()
        state = state.next_member()


def _describe(member: Member, frames: int, unit: str) -> str:
    parameters = sum(parameter.numel() for parameter in member.model.parameters())
    line = f"{member.architecture} on {member.streams}: {parameters:,} parameters"
    if get_model_spec(member.architecture).built_in and isinstance(member.model, Model):
        line += f", {count_flops(member.model, frames) / 1e9:.3g} GFLOPs a {unit}"
    return line
