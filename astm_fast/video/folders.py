"""A folder of videos as a folder of keypoint files of the same shape, which loading reads like any other."""

import os
import warnings
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from astm_fast.data.clip import NobodyError
from astm_fast.data.loading.sources import (
    BAD_VIDEOS_FILE,
    is_annotation_file,
    is_note,
    list_annotations,
    list_clips,
)
from astm_fast.data.readers import read_raw
from astm_fast.data.readers.archives import PICKLE_SUFFIXES
from astm_fast.data.readers.errors import naming
from astm_fast.data.store import is_store
from astm_fast.files import write_atomically
from astm_fast.video.decoding import SUFFIXES, VideoError, is_video
from astm_fast.video.estimation import estimate_videos
from astm_fast.video.estimators import Estimator, PoseOptions
from astm_fast.video.overlay import is_overlay
from astm_fast.video.pose_cache import folder_of, key, lock

# Judgements: the bad videos that a warning names, and the files beside videos that are tried as keypoints.
_SHOWN_FAULTS, _TRIED_FILES = 20, 10
Data = TypeVar("Data")


def list_videos(folder: str | os.PathLike[str]) -> list[Path]:
    """The videos under `folder`, if they are its data: if it has more of them than of keypoint files.

    People keep videos beside the keypoints that they made from them, and notes beside their videos.
    """
    folder = Path(folder)
    if not folder.is_dir() or is_store(folder):
        return []
    files = _files(folder)
    videos = _videos_among(files)
    if not videos or any(file.suffix.lower() in PICKLE_SUFFIXES for file in files if file.parent == folder):
        return []
    clips = list_clips(folder)
    if len(videos) > len(clips):
        _warn_of_others(folder, clips, "keypoint files", "videos")
        return videos
    if not any(map(_holds_keypoints, clips[:: max(len(clips) // _TRIED_FILES, 1)])):
        reason = f"files such as {clips[0]} cannot be read as keypoints"
        warnings.warn(f"{folder} is read for its videos, since {reason}", stacklevel=2)
        return videos
    names = sorted(map(str, clips))
    unconverted = [video for video in videos if not _begins_one(video.with_suffix(""), names)]
    _warn_of_others(folder, unconverted, "videos", "keypoint files")
    return []


def _files(root: Path) -> list[Path]:
    """All files under `root`, in order, but for hidden ones and those of runs. None is opened."""
    found: list[Path] = []
    visited: set[str] = set()
    for folder, folders, names in os.walk(root, followlinks=True):
        if os.path.realpath(folder) in visited or (visited and "run.json" in names):
            folders.clear()
            continue
        visited.add(os.path.realpath(folder))
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        found += [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
    return found


def _videos_among(files: list[Path]) -> list[Path]:
    """An overlay repeats another video, which could be in another split."""
    return [file for file in files if is_video(file) and not is_overlay(file)]


def _holds_keypoints(path: Path) -> bool:
    """A photo library exports a JSON file of metadata for each video, and that holds none."""
    try:
        with naming(path):
            read_raw(path)
    except ValueError as error:
        return isinstance(error, NobodyError)
    return True


def _begins_one(stem: Path, names: list[str]) -> bool:
    place = bisect_left(names, str(stem))
    return place < len(names) and names[place].startswith(str(stem))


def _warn_of_others(folder: Path, others: list[Path], kind: str, used: str) -> None:
    if others:
        warnings.warn(
            f"{folder} is read for its {used}, so {len(others)} {kind} are left out, such as {others[0]}; "
            "`astm-fast pose` turns videos into keypoint files",
            stacklevel=3,
        )


class _Contents(NamedTuple):
    """By relative path: where each file of keypoints or annotations is, and the list of bad videos."""

    files: dict[Path, Path | bytes]
    faults: list[str]

    def read(self, name: Path) -> bytes:
        content = self.files[name]
        return content if isinstance(content, bytes) else content.read_bytes()

    def differs(self, name: Path, out: Path) -> bool:
        return not (out / name).is_file() or (out / name).read_bytes() != self.read(name)

    def write(self, out: Path) -> None:
        """A file that is up to date is not touched, so the store that was made from it stays current."""
        for name in self.files:
            if self.differs(name, out):
                (out / name).parent.mkdir(parents=True, exist_ok=True)
                write_atomically(out / name, self.read(name))


def _contents(
    root: Path, videos: list[Path], tables: list[Path], estimator: Estimator, quiet: bool
) -> _Contents:
    outcomes = estimate_videos(videos, estimator, quiet=quiet)
    ids = _ids(root, videos)
    good = {video: file for video, file in outcomes.items() if not isinstance(file, VideoError)}
    files: dict[Path, Path | bytes] = {Path(f"{ids[video]}.npz"): file for video, file in good.items()}
    files |= {table.relative_to(root): table for table in tables}
    if bad := [video for video in videos if video not in good]:
        names = (video.relative_to(root).as_posix() for video in bad)
        files[Path(BAD_VIDEOS_FILE)] = os.fsencode("".join(f"{name}\n" for name in names))
    return _Contents(files, [str(outcomes[video]) for video in bad])


def _ids(root: Path, videos: list[Path]) -> dict[Path, Path]:
    """Paths from `root`, without the suffix unless that leaves another's name, or a note's such as `info`."""
    stems = Counter(video.with_suffix("") for video in videos)
    free = {stem for stem, count in stems.items() if count == 1 and not is_note(f"{stem.name}.npz")}
    names = (video.with_suffix("") if video.with_suffix("") in free else video for video in videos)
    return {video: name.relative_to(root) for video, name in zip(videos, names, strict=True)}


def _report(faults: list[str], videos: int) -> str:
    lines = [f"{len(faults)} of {videos} videos are left out:", *faults[:_SHOWN_FAULTS]]
    if len(faults) > _SHOWN_FAULTS:
        lines.append(f"and {len(faults) - _SHOWN_FAULTS} more; `astm-fast pose` names all")
    return "\n  ".join(lines)


@contextmanager
def keypoints_of(
    data: Data, options: PoseOptions | None = None, *, quiet: bool = False
) -> Iterator[Data | Path]:
    """A context that gives what `load_clips` takes for a folder of videos: their keypoints, in the cache.

    A video that is broken or shows nobody is left out, with a warning. Errors within the context name `data`.

    Args:
        data: a folder of videos. Any other data is given back as it is.
        options, quiet: as for `read_video`.

    Example:
        >>> from astm_fast.data import list_clips
        >>> with keypoints_of("videos") as keypoints:
        ...     len(list_clips(keypoints))
        1
    """
    root = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
    if root and is_annotation_file(root):
        root = root.parent
    if root is None or not (videos := list_videos(root)):
        yield data
        return
    estimator = (options or PoseOptions()).choose()
    contents = _contents(root, videos, list_annotations(root), estimator, quiet)
    if len(contents.faults) == len(videos):
        raise ValueError(_report(contents.faults, len(videos)))
    if contents.faults:
        warnings.warn(_report(contents.faults, len(videos)), stacklevel=1)
    mirror = folder_of("folders") / key(str(root.resolve()), estimator.key)
    with lock(mirror):
        contents.write(mirror)
        for file in mirror.rglob("*"):
            if file.is_file() and file.relative_to(mirror) not in contents.files:
                file.unlink()
    try:
        yield mirror
    except ValueError as error:
        raise ValueError(str(error).replace(str(mirror), str(root))) from None


def write_keypoints(
    videos: str | os.PathLike[str],
    out: str | os.PathLike[str],
    options: PoseOptions | None = None,
    *,
    overwrite: bool = False,
    quiet: bool = False,
) -> tuple[int, list[str]]:
    """Write a keypoint file for each video, with the folder's annotations, as `astm-fast pose` does.

    Args:
        videos: a video, or a folder of them.
        out: the folder to write into.
        options, quiet: as for `read_video`.
        overwrite: replace files with other content, which are otherwise a `ValueError`.

    Returns:
        How many videos have a file in `out`, and what is wrong with each of the others.

    Example:
        >>> write_keypoints("videos", "keypoints")
        (1, [])
    """
    path, out = Path(videos).expanduser(), Path(out).expanduser()
    if not path.exists():
        raise ValueError(f"{path}: no such file or folder")
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out}: it is a file; --out names a folder")
    root, found = (path, _videos_among(_files(path))) if path.is_dir() else (path.parent, [path])
    if not found:
        raise ValueError(f"{path}: it holds no videos ({', '.join(SUFFIXES)})")
    # Beside the videos the annotations are there already, and an earlier copy inside them is no original.
    is_apart = path.is_dir() and out.resolve() != path.resolve()
    tables = list_annotations(path) if is_apart else []
    if out.resolve().is_relative_to(path.resolve()):
        tables = [table for table in tables if not table.resolve().is_relative_to(out.resolve())]
    contents = _contents(root, found, tables, (options or PoseOptions()).choose(), quiet)
    if not path.is_dir():
        contents.files.pop(Path(BAD_VIDEOS_FILE), None)
    ours = [name for name in contents.files if name != Path(BAD_VIDEOS_FILE)]
    taken = [name for name in ours if (out / name).exists() and contents.differs(name, out)]
    if taken and not overwrite:
        raise ValueError(f"{out / taken[0]}: it exists with other content; change --out, or add --overwrite")
    contents.write(out)
    return len(found) - len(contents.faults), contents.faults
