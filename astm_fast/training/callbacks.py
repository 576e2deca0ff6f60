"""What `train` tells the user's callbacks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

_METRICS = ("learning_rate", "train_loss", "train_top1", "val_loss", "val_top1", "seconds")


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """The figures of an epoch that has just ended, as in its row of metrics.csv.

    Attributes:
        member: the name of the model that is training.
        epoch, epochs: this epoch's number from 1, and how many the member has.
        step: the epochs that the run has finished, over all its members. Each fold counts its own.
        fold: the name of the fold that is training, or None for the run's own model.
        learning_rate, train_loss, train_top1, seconds: of this epoch.
        val_loss, val_top1: None without validation clips.
        metrics: the figures that have a value, by name, as experiment trackers take them.

    Example:
        >>> from astm_fast import train
        >>> def stop_early(epoch):
        ...     return epoch.epoch == 2
        >>> len(train("clips", "early", widths=(8,), callbacks=[stop_early], quiet=True).history())
        2
    """

    member: str
    epoch: int
    epochs: int
    step: int
    fold: str | None
    learning_rate: float
    train_loss: float
    train_top1: float
    val_loss: float | None
    val_top1: float | None
    seconds: float

    @property
    def metrics(self) -> dict[str, float]:
        """The figures that have a value, by name, as experiment trackers take them."""
        return {name: value for name in _METRICS if (value := getattr(self, name)) is not None}


# It returns True to end the training.
Callback = Callable[[Epoch], object]


def checked_callbacks(callbacks: Iterable[Callback] | None) -> tuple[Callback, ...]:
    listed = tuple(callbacks) if isinstance(callbacks, Iterable) else () if callbacks is None else (None,)
    if not all(map(callable, listed)):
        raise ValueError(f"callbacks must be a list of functions that take an Epoch, not {callbacks!r}")
    return listed  # type: ignore[return-value]
