"""Annotations in XML and JSON: ELAN, CVAT, Label Studio and ActivityNet. Their actions count from 1."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import count, groupby
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.parsers import expat

from astm_fast.data.readers.annotation_formats.common import Context, Head
from astm_fast.data.readers.annotations import Annotation
from astm_fast.data.readers.extra import require

_action = partial(Annotation, counted="action")
# Label Studio puts eight hex digits before the name of an upload, and serves local files by a query.
_LABEL_STUDIO_PREFIX = re.compile(r"^.*upload/(\d+/)?[0-9a-f]{8}-|^.*\?d=")
# CVAT's shapes that are keypoints.
_POSE_SHAPES = ("skeleton", "points")


def _check_xml(path: Path) -> None:
    """Only a DOCTYPE can define entities, which may expand without end, and no annotation tool writes one."""

    def refuse(*_: object) -> None:
        raise ValueError("it has a DOCTYPE, which is not read; remove it")

    parser = expat.ParserCreate(namespace_separator=" ")
    parser.StartDoctypeDeclHandler = refuse
    try:
        parser.Parse(path.read_bytes(), True)
    except expat.ExpatError as error:
        raise ValueError(f"it is not XML: {error}") from None


def is_elan(_: Head) -> bool:
    """Its suffix is ELAN's own."""
    return True


def read_elan(path: Path, context: Context) -> Iterator[Annotation]:
    pympi = require("pympi", "ELAN files")
    _check_xml(path)
    document = pympi.Eaf(str(path), suppress_version_warning=True)
    if document.header.get("TIME_UNITS", "milliseconds") != "milliseconds":
        raise ValueError(f"its times are in {document.header['TIME_UNITS']}, and only milliseconds are read")
    tiers = document.tiers  # each starts with its annotations that have times, and those that refer to others
    tier = context.choose_tier(tiers, [name for name, (timed, refs, *_) in tiers.items() if timed or refs])
    if tier is None:
        return
    # Of several linked files, the one of the same name, or else the first video.
    media: dict[str, str] = min(
        document.media_descriptors,
        key=lambda media: (
            PurePosixPath(unquote(media["MEDIA_URL"])).stem != path.stem,
            media.get("MIME_TYPE", "").startswith("audio"),
        ),
        default={},
    )
    video, origin = unquote(media.get("MEDIA_URL", "")) or path.name, int(media.get("TIME_ORIGIN", 0))
    timed, refs, *_ = tiers[tier]
    labels = {key: own[2] for key, own in timed.items()} | {key: own[1] for key, own in refs.items()}
    for number, (key, label) in enumerate(labels.items(), 1):
        start, end = (document.timeslots[slot] for slot in _time_slots(document, key))
        if start is None or end is None:
            raise ValueError(f"action {number} of tier {tier!r} has no time; align it in ELAN")
        yield _action(number, video, (origin + start) / 1000, (origin + end) / 1000, label, unit="seconds")


def _time_slots(document: Any, key: str) -> tuple[str, str]:
    """Those of an annotation, or of the one that it refers to. pympi's own search never leaves a circle."""
    for _ in document.tiers:
        timed, refs, *_ = document.tiers[document.annotations[key]]
        if key in timed:
            return timed[key][:2]
        key = refs[key][0]
    raise ValueError(f"annotation {key} refers to itself")


def is_cvat(head: Head) -> bool:
    return bool(re.search(r"<annotations>\s*<version>", head.text)) and head.holds("<track ")


def read_cvat(path: Path, context: Context) -> Iterator[Annotation]:
    """A track has a shape on each frame of its task. The tiers are its label and its shapes' attributes."""
    _check_xml(path)
    root = ElementTree.parse(path).getroot()
    if len(root.findall("meta/project/tasks/task")) > 1:
        raise ValueError("it holds several tasks, whose frames are numbered as one; export each by itself")
    video = root.findtext("meta//source") or root.findtext("meta//task/name") or path.name
    step = int(root.findtext("meta//frame_filter", "").strip().removeprefix("step=") or 1)
    tracks = [track for track in root.iter("track") if len(track) and track[0].tag not in _POSE_SHAPES]
    attributes = (attribute.attrib["name"] for track in tracks for attribute in track.iter("attribute"))
    tiers = dict.fromkeys(["label", *attributes])
    tier, numbers = context.choose_tier(tiers, tiers), count(1)
    for track in tracks:
        labels = {}
        for shape in track:
            values = {own.get("name"): own.text or "" for own in shape} | {"label": track.attrib["label"]}
            labels[int(shape.attrib["frame"])] = "" if shape.get("outside") == "1" else values.get(tier, "")
        changes = [next(run) for _, run in groupby(sorted(labels), labels.get)]
        for start, end in zip(changes, [*changes[1:], max(labels) + step], strict=True):
            if labels[start]:
                yield _action(next(numbers), video, start, end, labels[start], unit="frames")


def is_label_studio(head: Head) -> bool:
    return head.holds('"timelinelabels"')


def read_label_studio(path: Path, context: Context) -> Iterator[Annotation]:
    """Frames count from 1, and include the end. The tiers are the names of the `TimelineLabels` tags."""
    tasks, numbers = json.loads(path.read_bytes()), count(1)
    tiers: dict[str, list[tuple[str, Any]]] = defaultdict(list)
    videos: dict[str, object] = {}
    for task in tasks if isinstance(tasks, list) else [tasks]:
        if "data" not in task:
            raise ValueError("its tasks have no `data`; export it as JSON, not JSON-MIN")
        done = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
        if len(done) > 1:
            done = [annotation for annotation in done if annotation.get("ground_truth")] or done
        if len(done) > 1:
            raise ValueError(
                f"task {task.get('id')} has {len(done)} annotations; keep one, or mark it as the ground truth"
            )
        for annotation in done:
            if (video := _video_of(task)) in videos:
                raise ValueError(
                    f"tasks {videos[video]} and {task.get('id')} both have a video {video!r}; keep one, "
                    "or name each one's recording under its `data`"
                )
            videos[video] = task.get("id")
            for result in annotation["result"]:
                if result["type"] == "timelinelabels":
                    tiers[result["from_name"]].append((video, result["value"]))
    for video, value in tiers[context.choose_tier(tiers, tiers) or ""]:
        for span in value["ranges"]:
            for label in value.get("timelinelabels") or [""]:
                start, end = max(int(span["start"]) - 1, 0), int(span["end"])
                yield _action(next(numbers), video, start, end, label, unit="frames")
    for number, video in enumerate(videos, 1):  # a task may be done and have no action
        yield Annotation(number, video, None, None, "", counted="task")


def _video_of(task: dict[str, Any]) -> str:
    fields = [
        value for key, value in task["data"].items() if "video" in key.lower() or len(task["data"]) == 1
    ]
    if len(fields) != 1 and "video" not in task["data"]:
        raise ValueError(f"task {task.get('id')} has no field `video` that names its recording")
    address = task["data"].get("video") or fields[0]
    return unquote(_LABEL_STUDIO_PREFIX.sub("", address).partition("?")[0])


def is_activitynet(head: Head) -> bool:
    return head.holds('"segment"', '"annotations"', '"label"')


def read_activitynet(path: Path, _: Context) -> Iterator[Annotation]:
    """A video with no annotations is left out: those of the test subset are not published."""
    content, numbers = json.loads(path.read_bytes()), count(1)
    for key, video in content.get("database", content).items():
        facts = {"unit": "seconds", "fps": float(video.get("fps") or 0), "split": video.get("subset", "")}
        for action in video["annotations"]:
            start, end = float(action["segment"][0]), float(action["segment"][1])
            yield _action(next(numbers), key.removeprefix("v_"), start, end, str(action["label"]), **facts)
