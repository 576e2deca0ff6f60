"""A run before its next step: its settings, its checkpoint, and its folder's description."""

import platform
from contextlib import suppress
from importlib import metadata
from typing import Any

import numpy as np

from astm_fast import __version__
from astm_fast.checkpoint import Checkpoint, Member
from astm_fast.data.datasets import SYNTHETIC, Data, data_path
from astm_fast.data.seen import SeenClips
from astm_fast.data.splits import require_separate_groups
from astm_fast.evaluation.selection import named_copies
from astm_fast.runs.folder import seen_by
from astm_fast.training.config import resolve_settings
from astm_fast.training.ensembles import build_members
from astm_fast.training.experiment import Experiment
from astm_fast.training.finetuning import inherited_settings, start_from
from astm_fast.training.monitor import Monitor
from astm_fast.training.originals import is_original, load_init
from astm_fast.training.runs import Run, list_splits
from astm_fast.training.settings import Settings
from astm_fast.training.state import TrainingState


def new_settings(run: Run, given: dict[str, Any]) -> Settings:
    """Those of a run that is to begin in `run`'s folder, with what it inherits if it is fine-tuned."""
    if "init" not in given:
        return resolve_settings(given)
    if Run(given["init"]).path.resolve() == run.path.resolve():
        raise ValueError(f"{run}: a run cannot replace the one that it starts from; choose another folder")
    inherited = inherited_settings(load_init(given["init"]), given.get("preset"))
    return resolve_settings(given, inherited)


def assemble(
    run: Run, data: Data, experiment: Experiment, resume: bool, saved: Checkpoint | None, monitor: Monitor
) -> Checkpoint:
    """Every member, as far as `saved` has trained it. Its `progress` is None if the run has finished.

    Unless it is to `resume`, this also describes the new run in its folder, once nothing can refuse it.
    """
    settings, store = experiment.settings, experiment.store
    if resume and (source := data_path(data)):  # the data may have moved
        run.write_record(run.record() | {"data": source})
    if saved and not saved.progress:
        monitor.say(f"{run} has already finished")
        return saved

    members = build_members(
        settings, store.layout, experiment.preprocessing, len(experiment.classes), experiment.set_head
    )
    checkpoint = new_checkpoint(experiment, members)
    experiment.introduce(monitor)
    if settings.init and not (saved and len(saved.members) == len(members)):
        origin = load_init(settings.init, settings, store.layout)
        fresh = start_from(origin, checkpoint, settings.init)
        assumed = f", taken to have the layout {origin.layout.name}" if is_original(settings.init) else ""
        new = f"; new: {', '.join(sorted(fresh))}" if fresh else ""
        monitor.say(f"Starting from {settings.init}{assumed}{new}")
    if saved:
        members[: len(saved.members)] = saved.members
        checkpoint.progress = saved.progress
    if not resume:
        start_run(run, data, experiment)
    checkpoint.run_id = run.record().get("id")
    return checkpoint


def new_checkpoint(experiment: Experiment, members: list[Member]) -> Checkpoint:
    """Of a run that has taken no step."""
    typical_frames, long_frames = (
        round(float(n)) for n in np.quantile(experiment.action_lengths(), [0.5, 0.99])
    )
    checkpoint = Checkpoint(
        experiment.store.layout,
        experiment.preprocessing,
        experiment.classes,
        typical_frames,
        members,
        TrainingState().to_progress(),
        long_frames=long_frames,
        frame_rate=experiment.frame_rate,
        reading=experiment.store.origin.get("reading", {}),
    )
    return experiment.described(checkpoint)


def start_run(run: Run, data: Data, experiment: Experiment) -> None:
    """Describe a new run in its folder, unless its splits leak."""
    settings, store = experiment.settings, experiment.store
    require_separate_groups(store, data)
    seen = SeenClips.of(store, experiment.splits["train"], experiment.splits["val"])
    seen += seen_by(settings.init)
    listed, test = list_splits(store, experiment.splits), experiment.splits["test"]
    if len(test) and named_copies(store, test, listed, seen).all():
        raise ValueError(
            f"{data}: every test clip is a copy of a training clip; "
            "without the test folder, some training clips are set aside to test on"
        )
    folds = {name: [store.ids[i] for i in clips] for name, clips in experiment.folds.items()}
    run.start(settings, _record(data, experiment), listed, seen, folds)


def _record(data: Data, experiment: Experiment) -> dict[str, Any]:
    versions = {"astm-fast": __version__, "python": platform.python_version()}
    for package in ("torch", "triton", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    source = data_path(data)
    where = {"data": source, "synthetic": source == SYNTHETIC, "split_by": experiment.store.split_by}
    machine = experiment.machine() | {"platform": platform.platform(), "versions": versions}
    return where | machine | {"decided": sorted(experiment.plan.decided)}
