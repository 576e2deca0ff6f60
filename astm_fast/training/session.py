"""`train`: from data and settings to a finished run, or on from where a run stopped."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from astm_fast import distributed
from astm_fast.data.datasets import Data
from astm_fast.devices import choose_device
from astm_fast.training.assembly import new_settings
from astm_fast.training.callbacks import Callback, checked_callbacks
from astm_fast.training.config import checked, merged, read_config
from astm_fast.training.custom import custom_parts, require_custom_parts
from astm_fast.training.fitting import begin, complete
from astm_fast.training.folds import announce_folds
from astm_fast.training.monitor import Monitor
from astm_fast.training.optimizers import OptimizerFactory
from astm_fast.training.resume import resumed_settings
from astm_fast.training.runs import Run
from astm_fast.training.setup import set_up_experiment
from astm_fast.training.side_by_side import train_side_by_side
from astm_fast.training.step import Loss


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
    callbacks: Iterable[Callback] | None = None,
    **settings: Any,
) -> Run:
    """Train a model or an ensemble, score it, and save it as a run. What is not set follows from the data.

    Args:
        data: a folder, a file or a store of labelled clips, videos or annotated recordings, or a `ClipStore`.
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
        callbacks: functions that are given an `Epoch` as each one ends. One that returns True ends the
            training, and the run is finished as it stands. One that raises leaves it to be resumed.
        **settings: any training setting, such as `model`, `epochs`, or `folds`, which cross-validates. They
            go on top of `config`.

    Returns:
        The `Run`, which goes wherever its folder's path does.

    Raises:
        ValueError: a setting is unknown or out of range, the data is faulty, or `out` holds a run already.
        FloatingPointError: the training has diverged.

    Example:
        >>> run = train("clips", "folded", widths=(8,), epochs=2, folds=2, quiet=True)
        >>> scores = run.scores()["folds"]
        >>> scores["clips"], 0 <= scores["top1"] <= 1
        (36, True)
    """
    if resume and overwrite:
        raise ValueError("choose one of --resume and --overwrite")
    custom, callbacks = custom_parts(loss, optimizer), checked_callbacks(callbacks)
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
        run = distributed.on_main(lambda: folder.latest() if resume else folder.for_new_run(overwrite))
        main = distributed.is_main()
        monitor = Monitor(run.tensorboard if main else None, quiet or not main, callbacks)
        data = distributed.on_main(run.source) if data is None else data
        if resume:
            chosen = distributed.on_main(lambda: resumed_settings(run, given))
        else:
            chosen = distributed.on_main(lambda: new_settings(folder, given))
        require_custom_parts(chosen, custom)
        if chosen.folds and distributed.world_size() > 1:
            raise ValueError("--folds trains in one process; start it without torchrun")
        inherited_frames = not resume and "init" in given and "frames" not in given
        experiment = replace(set_up_experiment(data, chosen, device, monitor, inherited_frames), **custom)
        if experiment.folds and not resume:
            folder.require_room_for_folds(len(experiment.folds))
        experiment, checkpoint = begin(run, data, experiment, resume, monitor)
        try:
            if checkpoint.progress:
                folds = announce_folds(run, data, experiment, monitor) if experiment.folds else []
                if ahead := train_side_by_side(run, experiment, checkpoint, folds, monitor):
                    checkpoint = ahead
                elif folds:
                    for fold in folds:
                        fold.work(None)
                    monitor.say("The final model:")
            complete(run, experiment, checkpoint, monitor)
        except FloatingPointError as error:
            raise FloatingPointError(
                f"{error}; {_kept(folder, run)}. A lower learning_rate usually helps"
            ) from None
        if run.path != folder.path:
            distributed.on_main(folder.adopt_replacement)
    return folder


def _kept(folder: Run, run: Run) -> str:
    if run.path != folder.path:
        return "the earlier run is kept"
    return "the last good checkpoint is kept" if run.has_weights() else "nothing was saved"
