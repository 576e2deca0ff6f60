import html
import re
from dataclasses import replace

import numpy as np

from astm_fast.data.synthetic import synthetic_recordings
from astm_fast.report import write_report
from astm_fast.training import evaluate
from tests.training.tiny import SMALL_WINDOWS, few_clips, train

LEARNS = {"widths": (16,), "frames": 8, "epochs": 12, "batch_size": 6, "optimizer": "adamw", "mirror": 0}


def test_a_wrong_label_heads_the_list(tmp_path):
    store = few_clips()
    labels, ids = store.labels.copy(), ["<i>wrong", *store.ids[1:]]
    labels[0] = (labels[0] + 1) % 3
    store = replace(store, labels=labels, ids=ids)
    run = train(tmp_path, store, folds=3, pool_splits=True, validation=0, **LEARNS)
    page = write_report(run, store).read_text(encoding="utf-8")
    listed = page.partition("Labels that look wrong")[2]
    first = [html.unescape(cell) for cell in re.findall("<bdi>([^<]*)</bdi>", listed)[:3]]
    assert first == ["<i>wrong", store.classes[labels[0]], few_clips()[0].label] and "<i>" not in page
    summary = run.scores()["folds"]
    assert f"<b>{summary['top1']:.1%}</b>top-1" in page and f"<b>{summary['top1']:.1%}</b>pooled" in page
    assert f">{evaluate(run, store, corrupt='ni')['top1']:.1%}</text>" in page
    assert "each by the fold that did not train on it" in page and "too high" not in page


def test_recordings_with_a_test_split_get_both_scores(tmp_path):
    store = synthetic_recordings(train=2, test=1)
    run = train(tmp_path, store, **SMALL_WINDOWS | {"folds": 2, "epochs": 1, "validation": 0})
    page = write_report(run, store).read_text(encoding="utf-8")
    assert "Scored on 1 test recording " in page and "2 folds divide the 2 training recordings" in page
    assert f"<b>{run.scores()['folds']['f1']['0.5']:.2f}</b>pooled F1" in page
    other = store.subset(np.arange(3) == 2)
    assert "Cross-validation" not in write_report(run, other).read_text(encoding="utf-8")
