"""`train`: from data and settings to a finished run, or on from where a run stopped."""

import json
import os
import platform
import warnings
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any

import numpy as np
import torch
from torch import Tensor

from astm_fast import __version__
from astm_fast.data.preprocessing import Preprocessing
from astm_fast.data.splits import hold_out
from astm_fast.data.store import ClipStore
from astm_fast.models import count_flops
from astm_fast.training import distributed
from astm_fast.training.checkpoint import Checkpoint, Progress, load_checkpoint, save_checkpoint
from astm_fast.training.evaluation import Scores, score_clips, seen_before
from astm_fast.training.loop import MemberLoop, Position, Task
from astm_fast.training.members import build_members, fit_weights, inherited_settings, start_from
from astm_fast.training.monitor import Monitor
from astm_fast.training.runs import SYNTHETIC, Data, Run, list_splits, open_data
from astm_fast.training.settings import MACHINE_KEYS, Settings, checked, read_config, resolve_settings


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
    run = Run(out)
    started = resume and run.started()
    device = distributed.choose_device(given.get("device", run.settings().device if started else None))
    with ExitStack() as stack:
        stack.enter_context(distributed.process_group(device))
        stack.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
        stack.enter_context(torch.enable_grad())
        main = distributed.is_main()
        monitor = Monitor(run.tensorboard if main else None, quiet or not main)

        # Only the first process touches the run's folder, and it replaces nothing until all is checked.
        distributed.on_main(lambda: stack.enter_context(run.locked()))
        resume = distributed.on_main(lambda: resume and run.started())
        chosen = distributed.on_main(
            lambda: _resumed(run, given) if resume else _fresh(run, given, overwrite)
        )
        if data is None and not resume:
            raise ValueError(
                f"name the data to train on; only a run that --resume finds in {run} knows its own"
            )
        data = distributed.on_main(run.source) if data is None else data
        task = _make_task(data, chosen, device, monitor)
        checkpoint = distributed.on_main(lambda: _starting_point(run, data, task, resume, monitor))
        try:
            _train_members(run, task, checkpoint, monitor)
        except FloatingPointError as error:
            kept = (
                f"{run.checkpoint} is the last good checkpoint"
                if run.checkpoint.exists()
                else "nothing was saved"
            )
            raise FloatingPointError(f"{error}; {kept}. A lower learning_rate usually helps") from None
        _finish(run, task, checkpoint)
    return run


def _fresh(run: Run, given: dict[str, Any], overwrite: bool) -> Settings:
    if not overwrite:
        run.require_free()
    if "init" not in given:
        return resolve_settings(given)
    if Run(given["init"]).path.resolve() == run.path.resolve():
        raise ValueError(f"{run}: a run cannot replace the one that it starts from; choose another folder")
    inherited = inherited_settings(load_checkpoint(given["init"]))
    if "preset" in given:  # it must then agree with the widths, rather than be ignored
        del inherited["widths"]
    return resolve_settings(given, inherited)


def _resumed(run: Run, given: dict[str, Any]) -> Settings:
    saved = run.settings()
    for key, value in given.items():
        if key not in MACHINE_KEYS and value != getattr(saved, key):
            raise ValueError(
                f"{run} was started with {key} {getattr(saved, key)!r} and cannot resume with {value!r}; "
                "--init starts a new run from its weights"
            )
    return replace(saved, **given)


def _make_task(data: Data, settings: Settings, device: torch.device, monitor: Monitor) -> Task:
    # The first process prepares the clips, and the others then find them prepared.
    with monitor.bar("reading clips") as progress:
        if distributed.world_size() > 1:
            distributed.on_main(lambda: len(open_data(data, settings, progress)))
        store = open_data(data, settings, progress)
    if len(set(store.ids)) < len(store):
        raise ValueError(f"{data}: several clips have the same name, so their scores could not be told apart")
    none = np.zeros(0, np.int64)
    splits = {name: store.splits.get(name, none) for name in ("train", "val", "test")}
    if len(np.unique(store.labels[splits["train"]])) < 2:
        raise ValueError(f"{data}: training needs clips of two or more classes")
    if not len(splits["val"]):
        held = hold_out(
            store, splits["train"], settings.validation, seed=settings.split_seed, group=settings.group
        )
        splits["train"], splits["val"] = held
    if settings.fusion_weights == "fitted" and not len(splits["val"]):
        raise ValueError("fusion weights are fitted on validation clips, and there are none")
    if (size := min(settings.batch_size, len(splits["train"]))) < distributed.world_size():
        raise ValueError(f"a batch of {size} clips cannot be shared by {distributed.world_size()} processes")
    preprocessing = Preprocessing.for_store(store, splits["train"], **settings.part(Preprocessing))
    task = Task(settings, store, splits, preprocessing, device)
    task.batcher("joint", augmented=True)  # refuses an augmentation that does not suit the clips
    return task


def _starting_point(run: Run, data: Data, task: Task, resume: bool, monitor: Monitor) -> Checkpoint:
    """Every member, as far as it has been trained. Its `progress` is None if the run has finished."""
    settings, store = task.settings, task.store
    splits = list_splits(store, task.splits)
    saved = load_checkpoint(run.checkpoint, resuming=True) if resume and run.checkpoint.exists() else None
    # As text, because the clips' order decides the batches too.
    if resume and (
        json.dumps(splits) != json.dumps(run.splits()) or (saved and saved.layout != store.layout)
    ):
        raise ValueError(f"{data} has changed since {run} began; --init starts a new run from its weights")
    members = build_members(settings, store.layout, task.preprocessing, len(store.classes))
    typical_frames = round(float(np.median(store.frames[task.splits["train"]])))
    beginning = Progress({"member": 0, "position": {}})
    checkpoint = Checkpoint(
        store.layout, task.preprocessing, store.classes, typical_frames, members, beginning
    )

    if saved and not saved.progress:
        monitor.say(f"{run} has already finished")
        return saved
    _introduce(task, monitor)
    if settings.init and not (saved and len(saved.members) == len(members)):
        fresh = start_from(load_checkpoint(settings.init), checkpoint, settings.init)
        monitor.say(f"Starting from {settings.init}" + f"; new: {', '.join(sorted(fresh))}" * bool(fresh))
    if saved:
        members[: len(saved.members)], checkpoint.progress = saved.members, saved.progress
    if not resume:
        run.start(settings, _record(data, task), splits)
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
        monitor.say(
            f"{member.architecture} on {member.streams}: {parameters:,} parameters, "
            f"{flops / 1e9:.3g} GFLOPs a clip"
            + f"; resuming after step {position.step}"
            * bool(position.step)
        )
        MemberLoop(member, task, position, monitor, partial(save, number)).run(state)
        position, state = Position(position.history), {}


def _finish(run: Run, task: Task, checkpoint: Checkpoint) -> None:
    """Settle the fusion, drop the optimiser's state, and only then look at the test clips."""

    def score(split: str) -> Scores:
        seen = task.store.digests[np.concatenate([task.splits[name] for name in seen_before(split)])]
        return score_clips(checkpoint, task.store, task.splits[split], seen, task.device)

    if checkpoint.progress:
        if task.settings.fusion_weights == "fitted":
            val = score("val")
            checkpoint.members = fit_weights(checkpoint.members, list(val.members.values()), val.labels)
        checkpoint.progress = None
        distributed.on_main(lambda: save_checkpoint(checkpoint, run.checkpoint))
    scores = {split: score(split).summary() for split in ("val", "test") if len(task.splits[split])}
    distributed.on_main(lambda: run.write_scores(scores))


def _introduce(task: Task, monitor: Monitor) -> None:
    store, splits = task.store, task.splits
    sizes = ", ".join(f"{len(clips):,} {name}" for name, clips in splits.items())
    monitor.say(
        f"Clips: {sizes} (split: {store.split_by}); {len(store.classes)} classes; layout {store.layout.name}"
    )
    if repeated := len(store.duplicates(np.concatenate([splits["train"], splits["val"]]), splits["test"])):
        monitor.say(
            f"{repeated} test clips are identical to a training clip; scores are also given without them"
        )
    if unseen := sorted(set(store.labels[splits["test"]]) - set(store.labels[splits["train"]])):
        names = ", ".join(store.classes[label] for label in unseen)
        warnings.warn(f"these classes have test clips but no training clips: {names}", stacklevel=2)
    machine = _machine(task)
    processes = f" in each of {machine['processes']} processes" * (machine["processes"] > 1)
    threads = f", {machine['threads']} thread{'s' * (machine['threads'] > 1)}" * (task.device.type == "cpu")
    monitor.say(f"Device: {machine['device']}, {machine['dtype']}{threads}{processes}")


def _machine(task: Task) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name(task.device) if task.device.type == "cuda" else "cpu",
        "dtype": str(task.dtype).removeprefix("torch."),
        "threads": torch.get_num_threads(),
        "processes": distributed.world_size(),
    }


def _record(data: Data, task: Task) -> dict[str, Any]:
    versions = {"astm-fast": __version__, "python": platform.python_version()}
    for package in ("torch", "triton", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    path = data.path if isinstance(data, ClipStore) else data
    source = path and (SYNTHETIC if str(path) == SYNTHETIC else os.path.abspath(os.path.expanduser(path)))
    where = {"data": source, "synthetic": source == SYNTHETIC, "split_by": task.store.split_by}
    return where | _machine(task) | {"platform": platform.platform(), "versions": versions}
