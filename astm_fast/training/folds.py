"""Cross-validation. Each fold is an ordinary run in a subfolder, which shares nothing with the others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from astm_fast.data.datasets import Data
from astm_fast.data.folds import drawn_by
from astm_fast.data.splits import split_caveat
from astm_fast.data.store import ClipStore
from astm_fast.runs.folder import SCORES_FILE
from astm_fast.training.callbacks import Callback
from astm_fast.training.experiment import Experiment
from astm_fast.training.fitting import begin, complete
from astm_fast.training.monitor import Monitor, Relay
from astm_fast.training.optimizers import OptimizerFactory
from astm_fast.training.processes import Job
from astm_fast.training.runs import Run
from astm_fast.training.settings import Settings
from astm_fast.training.setup import plan_experiment
from astm_fast.training.step import Loss


@dataclass(frozen=True)
class FoldJob:
    """All that one fold needs. It pickles if the user's own functions do, and writes only into `run`.

    `store` has the fold's splits, and `settings` are the whole run's, with nothing left open.
    """

    name: str
    run: Run
    data: Data
    store: ClipStore
    settings: Settings
    device: torch.device
    loss: Loss | None = None
    optimizer: OptimizerFactory | None = None
    callbacks: Sequence[Callback] = ()
    quiet: bool = False

    def train(self, relay: Relay | None = None) -> None:
        """Begin the fold or resume it. A finished one is left as it is."""
        if (self.run.path / SCORES_FILE).is_file():
            return
        monitor = Monitor(self.run.tensorboard, self.quiet, self.callbacks, self.name, relay)
        experiment = plan_experiment(self.data, self.store, self.settings, self.device)
        experiment = replace(experiment, loss=self.loss, optimizer=self.optimizer)
        complete(self.run, *begin(self.run, self.data, experiment, self.run.started(), monitor), monitor)


def fold_jobs(run: Run, data: Data, experiment: Experiment, monitor: Monitor) -> list[FoldJob]:
    """Those of the folds that `run` lists, if it does."""
    store, pool = experiment.store, np.union1d(experiment.splits["train"], experiment.splits["val"])
    position = {clip: i for i, clip in enumerate(store.ids)}
    settings = replace(experiment.settings, folds=None, pool_splits=False)
    shared = experiment.device, experiment.loss, experiment.optimizer, monitor.callbacks, monitor.quiet
    jobs = []
    for fold in run.folds():
        test = np.sort([position[clip] for clip in fold.clips])
        splits = {"train": np.setdiff1d(pool, test), "test": test}
        own = replace(store, splits=splits, split_by=drawn_by(store))
        jobs.append(FoldJob(fold.name, Run(fold.run), data, own, settings, *shared))
    return jobs


def announce_folds(run: Run, data: Data, experiment: Experiment, monitor: Monitor) -> list[Job]:
    """Say how the folds divide the data. Each job trains what is left of one, and says how it scored."""
    if not (jobs := fold_jobs(run, data, experiment, monitor)):
        return []
    noun, aside = experiment.noun, len(experiment.splits["test"])
    count = sum(len(job.store.splits["test"]) for job in jobs)
    if spent := sum(map(len, jobs[0].store.splits.values())) - count:
        monitor.say(
            f"{spent:,} {noun} are in no fold, and only train: {experiment.settings.init} has seen them, or "
            "others of their group or take."
        )
    if aside:
        monitor.say(
            f"{len(jobs)} folds divide the {count:,} training {noun}. The data's own {aside:,} test {noun} "
            "stay aside for the final model; --set pool_splits=true divides them too."
        )
        if caveat := split_caveat(jobs[0].store):
            monitor.say(f"As for the folds: {caveat[0].lower()}{caveat[1:]}")
    else:
        which = "the other" if spent else "all"
        monitor.say(f"{len(jobs)} folds divide {which} {count:,} {noun}, and test each of them once.")

    def work(number: int, job: FoldJob, relay: Relay | None) -> None:
        job.train(relay)
        group = "" if job.name == str(number) else f" ({job.name})"
        Monitor(None, job.quiet, relay=relay).say(
            f"Fold {number} of {len(jobs)}{group}: {_score_of(job.run)}"
        )

    return [Job(f"fold {number}", partial(work, number, job)) for number, job in enumerate(jobs, 1)]


def _score_of(fold: Run) -> str:
    scores = fold.scores().get("test", {})
    if "f1" in scores:
        return f"F1 {scores['f1']['0.5']:.3f} on {scores['recordings']:,} recordings"
    return "top-1 {top1:.1%} on {clips:,} clips".format(**scores) if "top1" in scores else "nothing to score"
