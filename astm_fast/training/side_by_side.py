"""Folds and members trained at the same time, since a small model's Python keeps it from using many cores.

A model's bits depend on its threads, and not on what trains beside it. So a run records its workers' threads,
and keeps them when it resumes, with however many workers.
"""

import importlib.util
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from astm_fast import distributed
from astm_fast.checkpoint import Checkpoint
from astm_fast.data.pipeline.repaired_store import MAX_IN_MEMORY
from astm_fast.models.catalogue import QUICK_PRESET
from astm_fast.models.registry import get_model_spec
from astm_fast.training.experiment import Experiment
from astm_fast.training.fitting import train_ahead
from astm_fast.training.monitor import Monitor, Relay
from astm_fast.training.processes import Job, free_memory, run_jobs, why_not_fork
from astm_fast.training.resume import saved_checkpoint
from astm_fast.training.runs import Run
from astm_fast.training.trainer import COMPANION_COST

_RECORD_KEY = "worker_threads"
# A member of fewer steps is done in about the time that a worker takes to warm up.
_LEAST_STEPS = 100
# A worker's memory, rounded up from the peaks of the `paper` models: a fixed part, and so much for each
# number in the outputs of the blocks, as if none of them halved the frames.
_WORKER_BYTES, _BYTES_AN_ACTIVATION = 300 << 20, 16


class Sharing(NamedTuple):
    """So many `workers` at a time, each on so many `threads`. Towards the end there may be `most`."""

    workers: int
    most: int
    threads: int


def train_side_by_side(
    run: Run, experiment: Experiment, checkpoint: Checkpoint, folds: Sequence[Job], monitor: Monitor
) -> Checkpoint | None:
    """Train the `folds` and the members, and give the checkpoint from which `complete` goes on.

    It gives None, and has trained nothing, where one after the other is as quick, or is all that is safe.
    """
    jobs = [*folds, *_member_jobs(run, experiment, checkpoint, alone=not folds, monitor=monitor)]
    if len(jobs) < 2 or not (sharing := _share(run, experiment, checkpoint, len(jobs), monitor)):
        return None
    if _RECORD_KEY not in run.record():
        run.write_record(run.record() | {_RECORD_KEY: sharing.threads})
    monitor.say(f"Side by side; workers: {sharing.workers}; threads of each: {sharing.threads}")
    # Or each worker would take over a second to import these, for its optimiser and its curves.
    importlib.import_module("torch._dynamo")
    if importlib.util.find_spec("tensorboard"):
        importlib.import_module("torch.utils.tensorboard")
    run_jobs(jobs, *sharing, monitor)
    if not (saved := saved_checkpoint(run)):
        return checkpoint
    members = saved.members + checkpoint.members[len(saved.members) :]
    return replace(checkpoint, members=members, progress=saved.progress)


def _member_jobs(
    run: Run, experiment: Experiment, checkpoint: Checkpoint, alone: bool, monitor: Monitor
) -> list[Job]:
    """One for each of the run's own members, which cost about the same, and one for all companions.

    A lone member outlasts its companions, so it pauses when they should be done, and goes on with all
    threads. Only beside the quick preset is their cost known. Other companions wait for their turn.
    """

    def work(indices: Sequence[int], epochs: int | None, relay: Relay | None) -> None:
        own = Monitor(monitor.tensorboard, monitor.quiet, relay=relay)
        for index in indices:
            train_ahead(run, experiment, checkpoint, index, own, epochs)

    settings, count = experiment.settings, len(checkpoint.members)
    companions = range(count - len(settings.companion_models()), count)
    accompanied, pause = bool(companions) and settings.preset == QUICK_PRESET, None
    if accompanied and alone and companions.start == 1 and settings.epochs:
        pause = math.ceil(settings.epochs * COMPANION_COST * len(companions))
    works = [partial(work, [index], pause) for index in range(companions.start)]
    if accompanied:
        works.append(partial(work, companions, None))
    return [Job(f"{'' if alone else 'final '}{number}", own) for number, own in enumerate(works, 1)]


def _share(
    run: Run, experiment: Experiment, checkpoint: Checkpoint, jobs: int, monitor: Monitor
) -> Sharing | None:
    asked, cores = experiment.settings.workers, torch.get_num_threads()
    recorded = run.record().get(_RECORD_KEY)
    if reason := _why_not(experiment, monitor):
        if asked and asked > 1:
            warnings.warn(f"training in one process, not in {asked}: {reason}", stacklevel=4)
        return None
    if not (asked or recorded) and (run.has_weights() or not _gains_safely(experiment, checkpoint)):
        return None
    room = asked or max(free_memory() // _worker_bytes(experiment, checkpoint), 1)
    threads = min(recorded, cores) if recorded else max(cores // min(jobs, room), 1)
    workers = min(asked or cores // threads, jobs, room)
    if workers == 1 and not recorded:
        return None
    # Workers of several threads must not share a core, since each would spin for the one that is paused.
    return Sharing(workers, min(2 * workers - 1, room) if threads == 1 else workers, threads)


def _why_not(experiment: Experiment, monitor: Monitor) -> str | None:
    if experiment.device.type != "cpu":
        return "a GPU trains one model at a time"
    if distributed.world_size() > 1:
        return "torchrun's processes share each batch instead"
    return "callbacks see the epochs in their order" if monitor.callbacks else why_not_fork()


def _gains_safely(experiment: Experiment, checkpoint: Checkpoint) -> bool:
    """The user's own code may keep state, which a worker would change only in its own copy."""
    built_in = all(get_model_spec(member.architecture).built_in for member in checkpoint.members)
    if not built_in or experiment.loss is not None or experiment.optimizer is not None:
        return False
    _, items = experiment.items("train", checkpoint.members[0].streams, augmented=False)
    return (experiment.settings.epochs or 0) * len(items) >= _LEAST_STEPS * experiment.batch_size


def _worker_bytes(experiment: Experiment, checkpoint: Checkpoint) -> int:
    """A fold repairs its own copy of the clips."""
    form, widths = experiment.preprocessing, checkpoint.members[0].config.get("widths", ())
    points = experiment.batch_size * form.num_person * form.frames * experiment.store.layout.num_joints
    clips = min(experiment.store.points.nbytes, MAX_IN_MEMORY) if experiment.folds else 0
    return _WORKER_BYTES + _BYTES_AN_ACTIVATION * points * sum(widths) + clips
