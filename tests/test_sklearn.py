import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from astm_fast import Recognizer
from astm_fast.sklearn import SkeletonClassifier
from tests.training.tiny import few_clips

X = [few_clips()[i].points[0] for i in range(len(few_clips()))]
Y = np.array([30, 4, 100])[few_clips().labels]
QUICK = {"widths": (16,), "frames": 8, "epochs": 12, "batch_size": 6, "mirror": 0, "device": "cpu"}


def test_it_learns_in_cross_val_score():
    assert len({len(clip) for clip in X}) > 1
    assert cross_val_score(SkeletonClassifier("kinect20", **QUICK), X, Y, cv=2).mean() > 0.7


def test_a_search_sets_any_setting_through_a_pipeline():
    epochs = []
    classifier = SkeletonClassifier(
        "kinect20", **QUICK | {"epochs": 1}, callbacks=[lambda e: epochs.append(e)]
    )
    pipeline = make_pipeline(FunctionTransformer(lambda clips: [clip[::2] for clip in clips]), classifier)
    grid = {"skeletonclassifier__streams": ["bone", "pose"]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(X, Y)
    assert [epoch.member for epoch in epochs] == ["bone"] * 2 + ["pose"] * 2 + [*search.best_params_.values()]
    assert set(search.predict(X)) <= set(Y)


def test_a_fitted_one_pickles_and_saves(tmp_path):
    labels = np.array(["wave", "unknown", "Wave"])[few_clips().labels]
    np.save(tmp_path / "clip.npy", X[0])
    classifier = SkeletonClassifier("kinect20", **QUICK | {"epochs": 1})
    probabilities = classifier.fit([tmp_path / "clip.npy", *X[1:]], labels).predict_proba(X)
    assert classifier.classes_.tolist() == ["Wave", "unknown", "wave"] and probabilities.shape == (len(X), 3)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(classifier)).predict_proba(X), probabilities)
    saved = Recognizer.load(classifier.recognizer().save(tmp_path / "model"))
    np.testing.assert_allclose(saved.predict(X[0]).probabilities, probabilities[0], atol=1e-5)
    with pytest.raises(NotFittedError):
        clone(classifier).predict(X)


def test_bad_input():
    for key, cause in (("epoch", "none of train's settings"), ("folds", "for a data set on disk")):
        with pytest.raises(ValueError, match=cause):
            SkeletonClassifier(**{key: 2})
    with pytest.raises(ValueError, match="18 clips, and y has 17"):
        SkeletonClassifier().fit(X, Y[1:])
    with pytest.raises(ValueError, match="clip 2"):
        SkeletonClassifier("kinect20").fit([*X[:2], X[2][:, :7], *X[3:]], Y)
