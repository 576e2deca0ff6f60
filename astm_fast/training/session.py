"""`train`: from data and settings to a finished run, or on from where a run stopped."""

import os
import platform
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any

import numpy as np
import torch
from torch import Tensor

from astm_fast import __version__
from astm_fast.checkpoint import Checkpoint, Progress, load_checkpoint, save_checkpoint
from astm_fast.data.pipeline.repaired_store import repaired
from astm_fast.data.splits import require_separate_groups
from astm_fast.data.store import ClipStore
from astm_fast.devices import choose_device
from astm_fast.models import count_flops
from astm_fast.training import distributed
from astm_fast.training.calibration import calibrated
from astm_fast.training.loop import MemberLoop, Position
from astm_fast.training.members import build_members, fit_weights, inherited_settings, start_from
from astm_fast.training.monitor import Monitor
from astm_fast.training.runs import SYNTHETIC, Data, Run, list_splits, seen_by
from astm_fast.training.seen import SeenClips
from astm_fast.training.settings import MACHINE_KEYS, Settings, checked, read_config, resolve_settings
from astm_fast.training.task import Task, make_task


def train(
    data: Data | None = None,
    out: str | os.PathLike[str] = "run",
    *,
    config: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Train on `data`, a path or a `ClipStore`, into the folder `out`, and score the result.

    `settings` are fields of `Settings`, and go on top of the YAML file `config`. With `resume` the run in
    `out` goes on from its last checkpoint, with its own settings and data; if there is none, it starts.
    """
    if resume and overwrite:
        raise ValueError("choose one of --resume and --overwrite")
    given = (read_config(config) if config else {}) | checked(settings)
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
        choose = partial(_resumed, run, given) if resume else partial(_fresh, folder, given)
        data = distributed.on_main(run.source) if data is None else data
        task = make_task(data, distributed.on_main(choose), device, monitor)
        saved = None
        if resume:
            saved = distributed.on_main(lambda: _saved_checkpoint(run))
            splits = distributed.on_main(lambda: _listed_splits(run, data, task, saved))
            task = replace(task, splits=splits, preprocessing=(saved or task).preprocessing)
        checkpoint = distributed.on_main(lambda: _starting_point(run, data, task, resume, saved, monitor))
        try:
            _train_members(run, task, checkpoint, monitor)
        except FloatingPointError as error:
            raise FloatingPointError(
                f"{error}; {_kept(folder, run)}. A lower learning_rate usually helps"
            ) from None
        _finish(run, task, checkpoint)
        if run.path != folder.path:
            distributed.on_main(folder.adopt_replacement)
    return folder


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
    inherited = inherited_settings(load_checkpoint(given["init"]))
    if "preset" in given:  # it must then agree with the widths, rather than be ignored
        del inherited["widths"]
    return resolve_settings(given, inherited)


def _resumed(run: Run, given: dict[str, Any]) -> Settings:
    run.require_unedited()
    saved = run.settings()
    for key, value in given.items():
        if key not in MACHINE_KEYS and value != getattr(saved, key):
            raise ValueError(
                f"{run} was started with {key} {getattr(saved, key)!r} and cannot resume with {value!r}; "
                "--init starts a new run from its weights"
            )
    return replace(saved, **given)


def _saved_checkpoint(run: Run) -> Checkpoint | None:
    if not run.checkpoint.exists():
        return None
    saved = load_checkpoint(run.checkpoint, resuming=True)
    run.require_own(saved)
    return saved


def _listed_splits(run: Run, data: Data, task: Task, saved: Checkpoint | None) -> dict[str, np.ndarray]:
    """The clips that the run began with, in their order, which decides the batches too."""
    store, listed = task.store, run.splits()
    position = {store.ids[i]: i for clips in task.splits.values() for i in clips}
    changed = ValueError(f"{data} has changed since {run} began; --init starts a new run from its weights")
    if position.keys() != {clip for clips in listed.values() for clip in clips}:
        raise changed
    splits = {name: np.array([position[clip] for clip in clips], np.int64) for name, clips in listed.items()}
    format_1 = run.is_format_1()
    for name, clips in list_splits(store, splits).items():
        for clip, (label, digest) in clips.items():
            listed_label, listed_digest = listed[name][clip]
            # At the time of format 1, readers kept as points some of what they now mark as missing.
            same = digest == listed_digest or (format_1 and np.isnan(store[position[clip]].points).any())
            if label != listed_label or not same:
                raise changed
    if saved and saved.layout != store.layout:
        raise changed
    return splits


def _starting_point(
    run: Run, data: Data, task: Task, resume: bool, saved: Checkpoint | None, monitor: Monitor
) -> Checkpoint:
    """Every member, as far as it has been trained. Its `progress` is None if the run has finished."""
    settings, store = task.settings, task.store
    if resume and (source := _source(data)):  # the data may have moved
        run.write_record(run.record() | {"data": source})
    if saved and not saved.progress:
        monitor.say(f"{run} has already finished")
        return saved

    members = build_members(settings, store.layout, task.preprocessing, len(store.classes))
    frames = repaired(store, task.preprocessing).frames[task.splits["train"]]
    typical_frames, long_frames = (round(float(it)) for it in np.quantile(frames, [0.5, 0.99]))
    beginning = Progress({"member": 0, "position": {}})
    checkpoint = Checkpoint(
        store.layout,
        task.preprocessing,
        store.classes,
        typical_frames,
        members,
        beginning,
        long_frames=long_frames,
    )

    task.introduce(monitor)
    if settings.init and not (saved and len(saved.members) == len(members)):
        fresh = start_from(load_checkpoint(settings.init), checkpoint, settings.init)
        monitor.say(f"Starting from {settings.init}" + f"; new: {', '.join(sorted(fresh))}" * bool(fresh))
    if saved:
        members[: len(saved.members)], checkpoint.progress = saved.members, saved.progress
    if not resume:
        require_separate_groups(store, data)
        seen = SeenClips.of(store, task.splits["train"], task.splits["val"]) + seen_by(settings.init)
        run.start(settings, _record(data, task), list_splits(store, task.splits), seen)
    checkpoint.run_id = run.record().get("id")
    return checkpoint


def _train_members(run: Run, task: Task, checkpoint: Checkpoint, monitor: Monitor) -> None:
    if checkpoint.progress is None:
        return
    position, state = Position(**checkpoint.progress.counters["position"]), checkpoint.progress.tensors

    def save(number: int, position: dict[str, Any], state: dict[str, Tensor]) -> None:
        progress = Progress({"member": number, "position": position}, state)
        run.write_history(position["history"])
        save_checkpoint(
            replace(checkpoint, members=checkpoint.members[: number + 1], progress=progress), run.checkpoint
        )

    for number in range(checkpoint.progress.counters["member"], len(checkpoint.members)):
        member = checkpoint.members[number]
        parameters = sum(parameter.numel() for parameter in member.model.parameters())
        flops = count_flops(member.model, task.preprocessing.frames)
        size = f"{parameters:,} parameters, {flops / 1e9:.3g} GFLOPs a clip"
        monitor.say(f"{member.architecture} on {member.streams}: {size}")
        if position.step:
            monitor.say(f"Resuming after step {position.step}")
        MemberLoop(member, task, position, monitor, partial(save, number)).run(state)
        position, state = Position(position.history), {}


def _finish(run: Run, task: Task, checkpoint: Checkpoint) -> None:
    """Settle the fusion, calibrate, drop the optimiser's state, and only then look at the test clips."""
    if checkpoint.progress:
        if task.settings.fusion_weights == "fitted":
            val = task.score(checkpoint, "val")
            checkpoint.members = fit_weights(checkpoint.members, list(val.members.values()), val.labels)
        checkpoint = calibrated(replace(checkpoint, progress=None), task)
        distributed.on_main(lambda: save_checkpoint(checkpoint, run.checkpoint))
    scores = {
        split: _summary(run, task, checkpoint, split) for split in ("val", "test") if len(task.splits[split])
    }
    distributed.on_main(lambda: run.write_scores(scores))


def _summary(run: Run, task: Task, checkpoint: Checkpoint, split: str) -> dict[str, Any]:
    copies = distributed.on_main(lambda: seen_by(run).before(split).copies(task.store, task.splits[split]))
    return replace(task.score(checkpoint, split), duplicate=copies).summary()


def _source(data: Data) -> str | None:
    path = data.path if isinstance(data, ClipStore) else data
    if path is None:
        return None
    return SYNTHETIC if str(path) == SYNTHETIC else os.path.abspath(os.path.expanduser(path))


def _record(data: Data, task: Task) -> dict[str, Any]:
    versions = {"astm-fast": __version__, "python": platform.python_version()}
    for package in ("torch", "triton", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    source = _source(data)
    where = {"data": source, "synthetic": source == SYNTHETIC, "split_by": task.store.split_by}
    return where | task.machine() | {"platform": platform.platform(), "versions": versions}
