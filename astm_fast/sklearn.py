"""Training and prediction as a scikit-learn classifier. It needs the extra `astm-fast[sklearn]`."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from astm_fast.checkpoint import decode_checkpoint, encode_checkpoint, load_checkpoint
from astm_fast.data.classes import is_unknown
from astm_fast.data.clip import Clip
from astm_fast.data.detect import Hints
from astm_fast.data.loading.sampling import SAMPLE_CLIPS, choose_joints, settle, stored_reading
from astm_fast.data.readers.arrays import from_array
from astm_fast.data.readers.errors import naming
from astm_fast.data.readers.raw_clip import RawClip
from astm_fast.data.reading import as_clip
from astm_fast.data.store import ClipStore
from astm_fast.inference import Recognizer
from astm_fast.layouts import LayoutLike
from astm_fast.training import Settings, train

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, column_or_1d
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'astm_fast.sklearn needs scikit-learn; in a clone, pip install ".[sklearn]"', name=error.name
    ) from error

# These say how clips are read, which happens here, before `train` gets them.
_READING = ("layout", "scored", "fps", "format")
# These concern a data set on disk and its splits, which are scikit-learn's business here.
_FOREIGN = {"protocol", "group", "folds", "pool_splits", "annotations", "tier", "ignore", "skip_bad"}
_FOREIGN |= {"estimator", "pose_model", "max_people"}
_PARAMETERS = ({field.name for field in fields(Settings)} | {"config", "callbacks"}) - _FOREIGN


class SkeletonClassifier(ClassifierMixin, BaseEstimator):
    """Trains as `astm_fast.train` does, on all the clips that `fit` is given.

    `X` is a list of clips of any lengths: arrays (T, V, C) or (M, T, V, C), keypoint files, or `Clip`s.

    Args:
        layout: the skeleton. Without it, the points have to tell.
        **settings: `train`'s settings, and its `config`, `loss`, `optimizer` and `callbacks`. Each is a
            parameter for `set_params` and `GridSearchCV`, whether it was given or not.

    Attributes:
        classes_: the sorted labels, in the order of `predict_proba`.

    Methods:
        fit(X, y): train on clips with labels of any type. Nothing stays on disk.
        predict(X): each clip's likeliest class, be the clip known or not.
        predict_proba(X): the calibrated probabilities (N, classes).
        recognizer(): the fitted model as a `Recognizer`.

    Example:
        >>> from astm_fast.data import list_clips
        >>> from sklearn.model_selection import cross_val_score
        >>> files = list_clips("clips")
        >>> labels = [file.parent.name for file in files]
        >>> cross_val_score(SkeletonClassifier("kinect20", widths=(8,), epochs=2), files, labels, cv=2).shape
        (2,)
    """

    def __init__(self, layout: LayoutLike | None = None, **settings: Any) -> None:
        self.layout = layout
        self.set_params(**settings)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """`layout`, and the settings that were given."""
        return {key: value for key, value in vars(self).items() if key in _PARAMETERS}

    def set_params(self, **params: Any) -> "SkeletonClassifier":
        """Their values are checked by `fit`."""
        for key in sorted(params.keys() - _PARAMETERS):
            cause = "is for a data set on disk" if key in _FOREIGN else "is none of train's settings"
            raise ValueError(f"SkeletonClassifier has no parameter {key!r}, which {cause}")
        self.__dict__.update(params)
        return self

    def fit(self, X: Iterable[Any], y: Any) -> "SkeletonClassifier":
        """Train on the clips `X` with the labels `y`, of any type. Nothing stays on disk."""
        sources, y = list(X), column_or_1d(y, warn=True)
        check_classification_targets(y)
        if len(sources) != len(y):
            raise ValueError(f"X has {len(sources)} clips, and y has {len(y)} labels")
        classes, labels = np.unique(y, return_inverse=True)
        # A run would reject a class of that name, and a classifier has to predict it.
        names = [f"class {name}" if is_unknown(name) else name for name in map(str, classes)]
        settings = {
            key: value for key, value in self.get_params().items() if key not in (*_READING, "joints")
        }
        with tempfile.TemporaryDirectory() as folder:
            run = train(self._store(sources, labels, names), folder, quiet=True, **settings)
            # As its file holds it, since a model need not pickle.
            self._encoded = encode_checkpoint(load_checkpoint(run))
        self.classes_ = classes
        self.__dict__.pop("_recognizer", None)
        return self

    def predict_proba(self, X: Iterable[Any]) -> np.ndarray:
        """The calibrated probabilities (N, classes)."""
        predictions = self.recognizer().predict_batch(X, **self._reading())
        rows = [prediction.probabilities for prediction in predictions]
        return np.array(rows, np.float64).reshape(-1, len(self.classes_))

    def predict(self, X: Iterable[Any]) -> np.ndarray:
        """Each clip's likeliest class, be the clip known or not."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def recognizer(self) -> Recognizer:
        """The fitted model, to `save`, `embed` with or follow a stream."""
        check_is_fitted(self, "classes_")
        return self._recognizer

    @cached_property
    def _recognizer(self) -> Recognizer:
        return Recognizer(decode_checkpoint(*self._encoded), self.get_params().get("device") or "auto")

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_recognizer"}

    def _reading(self) -> dict[str, Any]:
        return {key: self.get_params().get(key) for key in _READING}

    def _store(self, sources: list[Any], labels: np.ndarray, names: list[str]) -> ClipStore:
        """What the clips leave open is decided once for all, as for a folder of them."""
        reading = self._reading()
        part = {"part": self.get_params().get("joints")}
        hints = Hints.of(**reading, default=None, default_scored=None, reading=part)
        sample = [own for own in sources[:: len(sources) // SAMPLE_CLIPS + 1] if not isinstance(own, Clip)]
        hints = settle((partial(_raw, source, hints) for source in sample), hints)

        def clips() -> Iterator[Clip]:
            for index, (source, label) in enumerate(zip(sources, labels, strict=True)):
                with naming(f"clip {index}"):
                    clip = choose_joints(as_clip(source, **reading, reading=hints.reading), hints)
                    clip.require_layout()
                yield replace(clip, name=f"clip {index}", label=names[label])

        store = ClipStore.from_clips(clips(), classes=names)
        return replace(store, split_by="none", origin={"reading": stored_reading(hints)})


def _raw(source: Any, hints: Hints) -> RawClip:
    if isinstance(source, str | os.PathLike):
        return hints.read(Path(source))
    return replace(from_array(source), in_memory=True)
