import html
import re
from dataclasses import replace

import numpy as np
import pytest

import astm_fast
from astm_fast.data import Clip, ClipStore
from astm_fast.evaluation.segment_metrics import Timelines
from astm_fast.inference import Segment
from astm_fast.report import write_report
from astm_fast.report.timelines import lay_out_timelines
from astm_fast.training import evaluate
from tests.training.tiny import SMALL_WINDOWS, TINY, clips, recordings, train, write_folder

NAMES = ["<b>", "=1+1", "$x$", "走る", "</svg><script>alert(1)</script>", "a --> b & c", "{{ 7 * 7 }}", '"q"']


def test_the_page_is_whole_and_names_stay_text(tmp_path):
    source = clips()
    renamed = [replace(source[i], label=NAMES[source.labels[i]], name=f"<i>{i}") for i in range(len(source))]
    store = ClipStore.from_clips(renamed, splits=source.splits)
    run = train(tmp_path / "<u>", store, streams="joint,bone")
    path = write_report(run, store)
    page = path.read_text(encoding="utf-8")

    assert path == tmp_path / "<u>" / "report.html"
    assert not re.search(r"<(script|i|u|link)\b", page)
    assert all(link.startswith(("#", "data:")) for link in re.findall(r'(?:href|src)="([^"]*)', page))
    labels = {html.unescape(text) for text in re.findall(r"<text[^>]*>([^<]*)</text>", page)}
    assert {name for name in NAMES if len(name) <= 30} <= labels
    assert {"validation", "segment 4", "RND", "CFO", "NI"} <= labels
    summary = evaluate(run, store)
    assert f"<b>{summary['top1']:.1%}</b>top-1" in page
    assert "16 clips are too few" in page and "{:.1%} to {:.1%}".format(*summary["interval"]) in page
    rows = re.findall(r"<bdi>([^<]*)</bdi><td>2<td>([\d.%]+)<td>[^<]+<td>([\d.%]+)", page)
    assert {html.unescape(name): (f1, recall) for name, f1, recall in rows} == {
        name: (f"{it['f1']:.1%}", f"{it['recall']:.1%}") for name, it in summary["per_class"].items()
    }
    assert f"{evaluate(run, store, corrupt='ni')['top1']:.1%}" in labels
    assert page.count('class="skeleton"') >= 6
    with pytest.raises(ValueError, match="name the data"):
        write_report(run)
    assert path.read_text(encoding="utf-8") == page


def test_a_run_without_test_clips_or_an_adaptive_graph(tmp_path, monkeypatch):
    monkeypatch.setenv("ASTM_FAST_CACHE", str(tmp_path / "cache"))
    one_a_class = write_folder(tmp_path / "data", ClipStore.from_clips(clips()[i] for i in range(8)))
    run = train(tmp_path / "run", one_a_class, model="stgcn")
    page = write_report(run).read_text(encoding="utf-8")
    assert "Scored on 8 training clips" in page
    assert "likely to be too high" in page
    assert "A + B" in page
    assert "computed from the clip" not in page


def test_recordings_get_their_timelines(tmp_path):
    source = recordings()
    names = dict(zip(source.classes, NAMES, strict=True))
    annotations = [it.relabelled(names) for it in source.annotations]
    store = replace(source, classes=NAMES, annotations=annotations, ids=[f"<i>{it}" for it in source.ids])
    run = train(tmp_path / "run", store, **SMALL_WINDOWS)
    page, summary = write_report(run, store).read_text(encoding="utf-8"), evaluate(run, store)

    assert run.scores()["test"] == summary
    assert not re.search(r"<(script|i)\b", page)
    assert f"<b>{summary['f1']['0.5']:.2f}</b>F1" in page
    bars = re.findall(r'class="action( unmatched)?"[^>]*title="[^"]*">([^<]*)<', page)
    assert len(bars) == summary["actions"] + summary["found"]
    assert {html.unescape(label) for _, label in bars} == set(NAMES)
    right = sum(it["right"] for it in summary["classes"].values())
    assert sum(not unmatched for unmatched, _ in bars) == 2 * right


def test_of_a_long_recording_the_worst_stretches_are_drawn():
    store = ClipStore.from_clips([Clip(np.ones((1, 2400, 20, 3), np.float32), clips().layout)])
    true = [Segment(start, start + 12, "a") for start in range(6, 2400, 24)] + [Segment(2370, 2380, "b")]
    drawn = lay_out_timelines([Timelines("0", true, true[:-1], 0, 2400)], store, [0], typical_frames=1)
    assert (drawn["shown"], drawn["stretches"]) == (24, 100)
    *_, before, last = drawn["recordings"][0]["stretches"]
    missed = [[(it["left"], it["width"]) for it in own["true"] if not it["right"]] for own in (before, last)]
    assert missed == [[(18 / 24, 6 / 24)], [(0, 4 / 24)]]


def test_training_and_the_page_say_what_the_score_does_not_cover(tmp_path, capsys):
    lone = replace(clips(1)[0], label="<lone>")
    store = ClipStore.from_clips(
        [*(replace(clip, name=str(i)) for i, clip in enumerate(clips())), lone], splits={}
    )
    run = astm_fast.train(store, tmp_path, **TINY | {"epochs": 1, "model": "stgcn"})
    page = write_report(run, store).read_text(encoding="utf-8")
    assert "does not speak for new people" in " ".join("".join(capsys.readouterr()).split())
    assert "in no scored clip: &lt;lone&gt;." in page
