"""`train`: from data and settings to a finished run, or on from where a run stopped."""

import os
import platform
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from importlib import metadata
from typing import Any

import numpy as np
import torch

from astm_fast import __version__
from astm_fast.checkpoint import (
    Checkpoint,
    Member,
    decode_checkpoint,
    encode_checkpoint,
    load_checkpoint,
    save_checkpoint,
)
from astm_fast.data.pipeline.repaired_store import repaired
from astm_fast.data.splits import require_separate_groups
from astm_fast.devices import choose_device
from astm_fast.models import Model, count_flops
from astm_fast.models.registry import get_model_spec
from astm_fast.training import distributed
from astm_fast.training.calibration import calibrated
from astm_fast.training.config import checked, merged, read_config, resolve_settings
from astm_fast.training.custom import custom_parts, require_custom_parts
from astm_fast.training.datasets import SYNTHETIC, Data, data_path
from astm_fast.training.ensembles import build_members, fit_weights
from astm_fast.training.experiment import Experiment, set_up_experiment
from astm_fast.training.finetuning import inherited_settings, start_from
from astm_fast.training.monitor import Monitor
from astm_fast.training.optimizers import OptimizerFactory
from astm_fast.training.resuming import listed_splits, resumed_settings, saved_checkpoint
from astm_fast.training.runs import Run, list_splits, seen_by
from astm_fast.training.seen import SeenClips
from astm_fast.training.settings import Settings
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
        data: a folder, a file or a store of labelled clips, or a `ClipStore`.
        out: the run's folder.
        config: a YAML file of settings.
        resume: go on from the last checkpoint in `out`, with that run's settings and data. If there is no
            run, start one. A loss or optimiser of your own must be given again.
        overwrite: replace the run in `out`, once the new one has finished.
        quiet: print nothing.
        loss: a function or module from float32 logits (N, classes) and labels (N,) to their mean loss.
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
        chosen = distributed.on_main(
            lambda: resumed_settings(run, given) if resume else _fresh(folder, given)
        )
        require_custom_parts(chosen, custom)
        experiment = replace(set_up_experiment(data, chosen, device, monitor), **custom)
        saved = _shared_checkpoint(lambda: saved_checkpoint(run)) if resume else None
        if resume:
            splits = distributed.on_main(lambda: listed_splits(run, data, experiment, saved))
            experiment = replace(experiment, splits=splits, preprocessing=(saved or experiment).preprocessing)
        checkpoint = _shared_checkpoint(
            lambda: _starting_point(run, data, experiment, resume, saved, monitor)
        )
        assert checkpoint is not None
        try:
            _train_members(run, experiment, checkpoint, monitor)
        except FloatingPointError as error:
            raise FloatingPointError(
                f"{error}; {_kept(folder, run)}. A lower learning_rate usually helps"
            ) from None
        _finish(run, experiment, checkpoint)
        if run.path != folder.path:
            distributed.on_main(folder.adopt_replacement)
    return folder


def _shared_checkpoint(make: Callable[[], Checkpoint | None]) -> Checkpoint | None:
    """Made by the first process, for all. It travels as its file would, since a model need not pickle."""
    if distributed.world_size() == 1:
        return make()
    encoded = distributed.on_main(lambda: (checkpoint := make()) and encode_checkpoint(checkpoint))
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


def _fresh(run: Run, given: dict[str, Any]) -> Settings:
    if "init" not in given:
        return resolve_settings(given)
    if Run(given["init"]).path.resolve() == run.path.resolve():
        raise ValueError(f"{run}: a run cannot replace the one that it starts from; choose another folder")
    inherited = inherited_settings(load_checkpoint(given["init"]), given.get("preset"))
    return resolve_settings(given, inherited)


def _starting_point(
    run: Run, data: Data, experiment: Experiment, resume: bool, saved: Checkpoint | None, monitor: Monitor
) -> Checkpoint:
    """Every member, as far as it has been trained. Its `progress` is None if the run has finished."""
    settings, store = experiment.settings, experiment.store
    if resume and (source := data_path(data)):  # the data may have moved
        run.write_record(run.record() | {"data": source})
    if saved and not saved.progress:
        monitor.say(f"{run} has already finished")
        return saved

    members = build_members(settings, store.layout, experiment.preprocessing, len(store.classes))
    frames = repaired(store, experiment.preprocessing).frames[experiment.splits["train"]]
    typical_frames, long_frames = (round(float(it)) for it in np.quantile(frames, [0.5, 0.99]))
    checkpoint = Checkpoint(
        store.layout,
        experiment.preprocessing,
        store.classes,
        typical_frames,
        members,
        TrainingState().to_progress(),
        long_frames=long_frames,
    )

    experiment.introduce(monitor)
    if settings.init and not (saved and len(saved.members) == len(members)):
        fresh = start_from(load_checkpoint(settings.init), checkpoint, settings.init)
        new = f"; new: {', '.join(sorted(fresh))}" if fresh else ""
        monitor.say(f"Starting from {settings.init}{new}")
    if saved:
        members[: len(saved.members)] = saved.members
        checkpoint.progress = saved.progress
    if not resume:
        require_separate_groups(store, data)
        seen = SeenClips.of(store, experiment.splits["train"], experiment.splits["val"]) + seen_by(
            settings.init
        )
        run.start(settings, _record(data, experiment), list_splits(store, experiment.splits), seen)
    checkpoint.run_id = run.record().get("id")
    return checkpoint


def _train_members(run: Run, experiment: Experiment, checkpoint: Checkpoint, monitor: Monitor) -> None:
    if checkpoint.progress is None:
        return

    def save(state: TrainingState) -> None:
        begun = checkpoint.members[: state.member + 1]
        run.write_history(state.history)
        save_checkpoint(replace(checkpoint, members=begun, progress=state.to_progress()), run.checkpoint)

    state = TrainingState.from_progress(checkpoint.progress)
    for member in checkpoint.members[state.member :]:
        monitor.say(_describe(member, experiment.preprocessing.frames))
        if state.step:
            monitor.say(f"Resuming after step {state.step}")
        Trainer(member, experiment, state, monitor, save).run()
        state = state.next_member()


def _describe(member: Member, frames: int) -> str:
    parameters = sum(parameter.numel() for parameter in member.model.parameters())
    line = f"{member.architecture} on {member.streams}: {parameters:,} parameters"
    if get_model_spec(member.architecture).built_in and isinstance(member.model, Model):
        line += f", {count_flops(member.model, frames) / 1e9:.3g} GFLOPs a clip"
    return line


def _finish(run: Run, experiment: Experiment, checkpoint: Checkpoint) -> None:
    """Fit the fusion, calibrate, drop the optimiser's state, and only then look at the test clips."""
    if checkpoint.progress:
        if experiment.settings.fusion_weights == "fitted":
            val = experiment.score(checkpoint, "val")
            checkpoint.members = fit_weights(checkpoint.members, list(val.members.values()), val.labels)
        checkpoint = calibrated(replace(checkpoint, progress=None), experiment)
        distributed.on_main(lambda: save_checkpoint(checkpoint, run.checkpoint))
    scores = {
        split: _summary(run, experiment, checkpoint, split)
        for split in ("val", "test")
        if len(experiment.splits[split])
    }
    distributed.on_main(lambda: run.write_scores(scores))


def _summary(run: Run, experiment: Experiment, checkpoint: Checkpoint, split: str) -> dict[str, Any]:
    copies = distributed.on_main(
        lambda: seen_by(run).before(split).copies(experiment.store, experiment.splits[split])
    )
    return replace(experiment.score(checkpoint, split), duplicate=copies).summary()


def _record(data: Data, experiment: Experiment) -> dict[str, Any]:
    versions = {"astm-fast": __version__, "python": platform.python_version()}
    for package in ("torch", "triton", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    source = data_path(data)
    where = {"data": source, "synthetic": source == SYNTHETIC, "split_by": experiment.store.split_by}
    return where | experiment.machine() | {"platform": platform.platform(), "versions": versions}
