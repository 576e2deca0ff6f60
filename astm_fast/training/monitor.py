"""What a run shows while it trains: a progress bar, its scores, the time left, and TensorBoard's curves."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from astm_fast.training.callbacks import Callback, Epoch

# These three are judgements: a bar that looks alive, curves that lag little, and two digits of a duration.
_SECONDS_BETWEEN_DRAWS, _SECONDS_BETWEEN_FLUSHES, _MOST_OF_A_UNIT = 0.2, 10, 100
_CURVES = {
    "train_loss": "loss/train",
    "val_loss": "loss/val",
    "train_top1": "top1/train",
    "val_top1": "top1/val",
    "learning_rate": "learning_rate",
}

# Sends a worker's message to the process that has the terminal; `processes.run_jobs` lists the kinds.
Relay = Callable[..., None]


class Monitor:
    """Prints unless `quiet`, and writes curves under `tensorboard` if that and its package are there.

    That of a `fold` shows only the bars and the time left. A worker's hands all that it shows to `relay`.
    """

    def __init__(
        self,
        tensorboard: Path | None,
        quiet: bool,
        callbacks: Sequence[Callback] = (),
        fold: str | None = None,
        relay: Relay | None = None,
    ) -> None:
        self.tensorboard, self.quiet, self.callbacks, self.fold = tensorboard, quiet, callbacks, fold
        self.console = Console(quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._writer: Any = None
        self._announced, self._relay = False, relay

    def say(self, text: str) -> None:
        if self.fold is None:
            self.tell(text)

    def tell(self, text: str) -> None:
        """Even in a fold."""
        if self._relay:
            self._relay("line", text)
        else:
            self.console.print(text)

    def call_back(self, history: Sequence[Mapping[str, Any]], epochs: int) -> bool:
        """Tell every callback of the last epoch in `history`. Says whether one of them ends the training."""
        epoch = Epoch(**history[-1], epochs=epochs, step=len(history), fold=self.fold)
        answers = [callback(epoch) for callback in self.callbacks]
        # A tracker's logging function may return some object, which must not pass for True.
        return any(answer is True or answer is np.True_ for answer in answers)

    @contextmanager
    def bar(self, name: str, done: int = 0) -> Iterator[Callable[[int, int | None], None]]:
        """A bar on a terminal, moved by calling it with the count done and the total."""
        drawn = 0.0

        def advance(count: int, total: int | None) -> None:
            nonlocal drawn
            if time.monotonic() - drawn > _SECONDS_BETWEEN_DRAWS:
                drawn = time.monotonic()
                draw(name, count, total)

        with ExitStack() as stack:
            if self._relay:
                draw = partial(self._relay, "bar")
            else:
                draw = partial(stack.enter_context(self.bars()), name)
            draw(name, done, None)
            yield advance

    @contextmanager
    def bars(self) -> Iterator[Any]:
        """Called with a key, a name, the count done and the total, it moves that key's bar.

        Another name starts the bar anew, and None removes it.
        """
        names = TextColumn("{task.description}", markup=False)
        columns = names, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        # Without a thread of its own, because the readers of clips and the workers fork.
        bars = Progress(*columns, console=self.console, transient=True, auto_refresh=False)
        shown: dict[str, tuple[str, TaskID]] = {}

        def draw(key: str, name: str | None, count: int, total: int | None) -> None:
            if key in shown and shown[key][0] != name:
                bars.remove_task(shown.pop(key)[1])
            if name is not None:
                if key not in shown:
                    shown[key] = name, bars.add_task(name, total=total, completed=count)
                bars.update(shown[key][1], completed=count, total=total, refresh=True)

        with bars if self.console.is_terminal else nullcontext():
            yield draw

    def announce_time(self, steps: int, seconds: float | None) -> None:
        """Say once in a run how much of it is left."""
        if seconds and not self._announced:
            self._announced = True
            where = "" if self.fold is None else " in this fold"
            self.tell(f"{steps:,} steps to go{where}, in about {_duration(seconds)}")

    def epoch(self, row: Mapping[str, Any], epochs: int, seconds_left: float | None) -> None:
        line = f"epoch {row['epoch']:>{len(str(epochs))}}/{epochs}"
        for side in ("train", "val"):
            if row[f"{side}_loss"] is not None:
                line += f"   {side} loss {row[f'{side}_loss']:.3f}, top-1 {row[f'{side}_top1']:6.1%}"
        if seconds_left:
            line += f"   {_duration(seconds_left)} left"
        self.say(line)

    @contextmanager
    def curves(self, name: str, history: Sequence[Mapping[str, Any]]) -> Iterator[None]:
        """Plot one member. Its curves are redrawn from `history`, so a resumed run has no gap or overlap."""
        if self.tensorboard is None or not find_spec("tensorboard"):
            yield
            return
        from torch.utils.tensorboard import SummaryWriter  # needs the extra, and is slow to import

        for earlier in (self.tensorboard / name).glob("events.out.tfevents.*"):
            earlier.unlink()
        with SummaryWriter(str(self.tensorboard / name), flush_secs=_SECONDS_BETWEEN_FLUSHES) as self._writer:
            for row in history:
                if row["member"] == name:
                    self.plot(row)
            yield

    def plot(self, row: Mapping[str, Any]) -> None:
        for key, tag in _CURVES.items():
            if self._writer and row[key] is not None:
                self._writer.add_scalar(tag, row[key], row["epoch"])


def _duration(seconds: float) -> str:
    if seconds < _MOST_OF_A_UNIT:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds / 60 < _MOST_OF_A_UNIT else f"{seconds / 3600:.1f} h"
