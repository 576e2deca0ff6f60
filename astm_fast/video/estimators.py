"""What a pose estimator is, how to add one, and which one a command uses."""

import inspect
import os
import re
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from astm_fast.data.clip import mark_missing
from astm_fast.layouts import Layout, LayoutLike, get_layout
from astm_fast.video.download import load_model, model_id
from astm_fast.video.landmarker import Landmarker, checked_version, without_native_logs
from astm_fast.video.pose_cache import key

MEDIAPIPE = "mediapipe"
DEFAULT_PEOPLE = 2  # a judgement: enough for an interaction, and looking for more costs time
_RECORDED_MEDIAPIPE = re.compile(r"mediapipe \(model ([0-9a-f]{12}), max_people (\d+)\)")


class PoseEstimator(Protocol):
    """Finds people in pictures. Each thread makes one, and shows it a video's pictures in order.

    One that remembers earlier pictures also has `reset()`, which is called after each run of them.
    """

    @property
    def layout(self) -> LayoutLike:
        """The joints that it finds. It is read from the class, so make it a class attribute."""

    def __call__(self, picture: np.ndarray) -> Any:
        """From RGB uint8 (height, width, 3) to (people, joints, 3): x and y in pixels, and a confidence.

        People may come in any order. An empty array or list means nobody.
        """


@dataclass(frozen=True)
class Estimator:
    """A kind of `PoseEstimator`, ready to be made.

    Attributes:
        name: what a run records.
        version: changes whenever the poses could, so that the cache does not serve stale ones.
        threads: the most that may run at once.
        quiet: a context in which it prints nothing of its own.
    """

    name: str
    version: str
    layout: Layout
    make: Callable[[], PoseEstimator]
    threads: int | None = None
    quiet: Callable[[], AbstractContextManager[None]] = nullcontext

    @property
    def key(self) -> str:
        return key(self.name, self.version, self.layout.to_dict())

    def find(self, estimator: PoseEstimator, picture: np.ndarray) -> np.ndarray:
        """The checked poses (people, V, 3) in a picture, with NaN for the joints that are missing."""
        found = estimator(picture)
        poses = np.array([] if found is None else found, np.float32)
        shape = (self.layout.num_joints, 3)
        if poses.size and poses.shape[1:] != shape:
            raise ValueError(
                f"estimator {self.name} gave an array {poses.shape}; expected (people, {shape[0]}, 3): "
                f"x, y and a confidence for each joint of layout {self.layout.name}"
            )
        poses = poses.reshape(-1, *shape)
        poses[np.isinf(poses)] = np.nan
        mark_missing(poses, scored=True)
        return poses[~np.isnan(poses[..., 0]).all(axis=1)]


def reset(estimator: PoseEstimator) -> None:
    if forget := getattr(estimator, "reset", None):
        forget()


_registry: dict[str, Estimator] = {}
_Class = TypeVar("_Class", bound=type)


def register_estimator(
    name: str, *, version: str = "", threads: int | None = None
) -> Callable[[_Class], _Class]:
    """A decorator that makes a pose estimator known as `--estimator NAME`.

    Its class takes no arguments, and has a class attribute `layout`. A call takes an RGB picture, uint8
    (height, width, 3), and returns (people, V, 3): x and y in pixels, and a confidence.

    Args:
        name: one word, which a run records.
        version: change it when the poses change but the class's source does not, as with new weights.
        threads: the most instances that run at once; by default one a core. Give 1 for a model on a GPU.

    Example:
        >>> from astm_fast.video import PoseOptions, read_video
        >>> @register_estimator("markers")
        ... class Markers:
        ...     layout = {"joints": ["red", "green", "blue"], "parents": [0, 0, 0]}
        ...
        ...     def __call__(self, picture):
        ...         places = [np.argwhere(picture[..., colour] > 127).mean(0) for colour in range(3)]
        ...         return [[(x, y, 1.0) for y, x in places]]
        >>> read_video("exercise.mp4", PoseOptions(estimator="markers")).points.shape
        (1, 60, 3, 3)
    """
    if not re.fullmatch(r"[\w.-]+", name) or name == MEDIAPIPE:
        raise ValueError(f"an estimator's name is one word other than {MEDIAPIPE}, not {name!r}")

    def register(kind: _Class) -> _Class:
        if not hasattr(kind, "layout"):
            raise ValueError(f'estimator {name} needs a class attribute such as layout = "coco17"')
        source = kind.__qualname__
        with suppress(OSError, TypeError):  # a notebook's classes have none
            source = inspect.getsource(kind)
        _registry[name] = Estimator(name, key(version, source), get_layout(kind.layout), kind, threads)
        return kind

    return register


@dataclass(frozen=True, kw_only=True)
class PoseOptions:
    """How poses are found in videos.

    Args:
        estimator: "mediapipe", or a registered name. By default the one in `trained_with`, or else MediaPipe.
        pose_model: MediaPipe's `.task` file.
        max_people: how many people MediaPipe looks for; by default as in `trained_with`, or else 2.
        trained_with: the estimator that a run recorded: `recognizer.checkpoint.reading.get("estimator")`.

    Example:
        >>> from astm_fast.video import read_video
        >>> len(read_video("exercise.mp4", PoseOptions(max_people=1)).points)
        1
    """

    estimator: str | None = None
    pose_model: str | os.PathLike[str] | None = None
    max_people: int | None = None
    trained_with: str | None = None

    def choose(self) -> Estimator:
        recorded = _RECORDED_MEDIAPIPE.fullmatch(self.trained_with or "")
        name = self.estimator or (None if recorded else self.trained_with) or MEDIAPIPE
        model, people = (recorded[1], int(recorded[2])) if recorded else (None, DEFAULT_PEOPLE)
        chosen = self._mediapipe(model, people) if name == MEDIAPIPE else self._own(name)
        # Looking for more people or fewer does not change a person's poses.
        if self.trained_with and self.trained_with.partition(",")[0] != chosen.name.partition(",")[0]:
            warnings.warn(
                f"the run was trained on poses from {self.trained_with}, and these are from {chosen.name}",
                stacklevel=2,
            )
        return chosen

    def _mediapipe(self, earlier_model: str | None, earlier_people: int) -> Estimator:
        people = earlier_people if self.max_people is None else self.max_people
        if people < 1:
            raise ValueError(f"max_people must be above 0, not {people}")
        version = checked_version()
        model = load_model(self.pose_model, earlier_model)
        return Estimator(
            f"{MEDIAPIPE} (model {model_id(model)}, max_people {people})",
            version,
            get_layout(Landmarker.layout),
            partial(Landmarker, model, people),
            quiet=without_native_logs,
        )

    def _own(self, name: str) -> Estimator:
        if name not in _registry:
            problem = "unknown estimator" if self.estimator else "the run was trained on poses from estimator"
            raise ValueError(
                f"{problem} {name!r}; --import the file that registers it, "
                f"or give --estimator {' or '.join([MEDIAPIPE, *_registry])}"
            )
        if (self.pose_model, self.max_people) != (None, None):
            raise ValueError(f"--pose-model and --max-people are for {MEDIAPIPE}, not for estimator {name}")
        return _registry[name]
