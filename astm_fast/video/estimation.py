"""Estimating the poses of many videos on all cores, piece by piece, and never twice.

Threads suffice, because decoders and estimators release the GIL. They also need no pickling, and no fork of
a process that has started PyTorch.
"""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from astm_fast.data import Clip, read_clip, save_clip
from astm_fast.files import write_atomically
from astm_fast.video.decoding import Piece, Video, VideoError
from astm_fast.video.detections import Detections, to_clip
from astm_fast.video.estimators import Estimator, PoseOptions, reset
from astm_fast.video.extra import require
from astm_fast.video.pose_cache import NOBODY, is_whole, key, lock, poses_file

# A video's keypoint file in the cache, or why it has none.
Outcome = Path | VideoError


def read_video(
    path: str | os.PathLike[str], options: PoseOptions | None = None, *, quiet: bool = False
) -> Clip:
    """The people in a video, as a `Clip` with x and y in the upright picture's pixels, and a confidence.

    Args:
        path: the video. Its poses are estimated once, and then come from the cache.
        options: which estimator finds the poses; by default MediaPipe.
        quiet: print no notice and no progress bar.

    Raises:
        ValueError: the video is broken or shows nobody, or the extra `video` is not installed.

    Example:
        >>> clip = read_video("exercise.mp4")
        >>> clip.picture, clip.fps, clip.dims, clip.scored
        ((96, 64), 25.0, 2, True)
    """
    path = Path(path).expanduser()
    return replace(read_clip(keypoint_file(path, options, quiet=quiet)), name=path.stem)


def keypoint_file(video: Path, options: PoseOptions | None = None, *, quiet: bool = False) -> Path:
    """A video's keypoints in the cache."""
    outcome = estimate_videos([video], options, quiet=quiet)[video]
    if isinstance(outcome, VideoError):
        raise outcome
    return outcome


def estimate_videos(
    paths: Sequence[Path], options: PoseOptions | Estimator | None = None, *, quiet: bool = False
) -> dict[Path, Outcome]:
    """For each video its keypoint file in the cache, or the error that says why it has none."""
    require("av")
    estimator = options if isinstance(options, Estimator) else (options or PoseOptions()).choose()
    with ThreadPoolExecutor(_cores()) as pool:
        outcomes = dict(zip(paths, pool.map(lambda path: _locate(path, estimator), paths), strict=True))
    # Copies of a video share a file, so one of them is enough.
    wanted = {file: path for path, file in outcomes.items() if isinstance(file, Path) and not is_whole(file)}
    faults = _estimate(wanted, estimator, quiet) if wanted else {}
    for path, file in outcomes.items():
        if isinstance(file, Path) and file in faults:
            outcomes[path] = VideoError(str(faults[file]).replace(str(wanted[file]), str(path), 1))
        elif isinstance(file, Path) and file.stat().st_size == len(NOBODY):
            outcomes[path] = VideoError(f"{path}: {estimator.name.split()[0]} finds nobody in it")
    return outcomes


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _locate(path: Path, estimator: Estimator) -> Outcome:
    if not path.is_file():
        return VideoError(f"{path}: no such file")
    if not os.access(path, os.R_OK):
        return VideoError(f"{path}: no permission to read it")
    if not path.stat().st_size:
        return VideoError(f"{path}: the file is empty")
    return poses_file(path, estimator.key)


def _estimate(wanted: dict[Path, Path], estimator: Estimator, quiet: bool) -> dict[Path, VideoError]:
    """Write each keypoint file of `wanted` from its video. Returns the faults, by keypoint file."""
    faults: dict[Path, VideoError] = {}
    videos: dict[Path, Video] = {}
    for file, path in wanted.items():
        try:
            videos[file] = Video.probe(path)
        except VideoError as error:
            faults[file] = error
    if not videos:
        return faults
    # The longest first, so that no core is left with one at the end.
    jobs = [(file, piece) for file, video in videos.items() for piece in video.pieces]
    jobs.sort(key=lambda job: -job[1].frames)
    frames = sum(piece.frames for file, piece in jobs if not is_whole(_piece_file(file, piece)))
    threads = min(estimator.threads or _cores(), len(jobs))
    what = next(iter(videos.values())).path if len(videos) == 1 else f"{len(videos):,} videos"
    notice = f"Estimating poses in {what} ({frames:,} frames) with {estimator.name}; threads: {threads}"
    if not quiet:
        print(notice, file=sys.stderr)

    with ExitStack() as stack:
        stack.enter_context(estimator.quiet())
        console = require("rich.console").Console(stderr=True)
        hidden = quiet or not console.is_terminal
        bar = require("rich.progress").Progress(console=console, transient=True, disable=hidden)
        task = stack.enter_context(bar).add_task("frames", total=frames)
        workers = _Workers(estimator, lambda: bar.advance(task))
        pool = stack.enter_context(ThreadPoolExecutor(threads))
        stack.callback(workers.stopped.set)  # Ctrl-C or a failing estimator need not wait for the others
        running = {pool.submit(workers.run, videos[file], piece, file): file for file, piece in jobs}
        left = {file: len(video.pieces) for file, video in videos.items()}
        for future in as_completed(running):
            file = running[future]
            try:
                future.result()
                left[file] -= 1
                if not left[file]:
                    _assemble(videos[file], file, estimator)
            except VideoError as error:
                faults[file] = error
    return faults


def _piece_file(file: Path, piece: Piece) -> Path:
    return file.with_suffix(f".{key(piece)}.piece")


class _Workers:
    """Each thread's own estimator, and what the threads share."""

    def __init__(self, estimator: Estimator, advance: Callable[[], None]) -> None:
        self.estimator, self.advance = estimator, advance
        self.stopped = threading.Event()
        self._own = threading.local()
        self._making = threading.Lock()

    def run(self, video: Video, piece: Piece, file: Path) -> None:
        """Estimate a piece, unless an earlier run or another process has."""
        if self.stopped.is_set():
            return
        with lock(piece_file := _piece_file(file, piece)):
            if not (is_whole(piece_file) or is_whole(file)):
                self._detect(video, piece).save(piece_file)

    def _detect(self, video: Video, piece: Piece) -> Detections:
        if not hasattr(self._own, "instance"):
            with self._making:  # an estimator may download its weights as it starts
                self._own.instance = self.estimator.make()
        instance = self._own.instance
        nobody = np.empty((0, self.estimator.layout.num_joints, 3), np.float32)
        times, found, damaged, size = [], [], [], (0, 0)
        try:
            for time, picture in video.pictures(piece):
                if self.stopped.is_set():
                    raise CancelledError
                times.append(time)
                damaged.append(picture is None)
                found.append(nobody if picture is None else self.estimator.find(instance, picture))
                size = size if picture is None else (picture.shape[1], picture.shape[0])
                self.advance()
        finally:
            reset(instance)
        counts = np.array([len(poses) for poses in found], np.int64)
        poses = np.concatenate([nobody, *found])
        return Detections(np.array(times), counts, poses, np.array(size), np.array(damaged, bool))


def _assemble(video: Video, file: Path, estimator: Estimator) -> None:
    """Replace a video's pieces in the cache by its keypoint file."""
    files = [_piece_file(file, piece) for piece in video.pieces]
    with lock(file):
        if not is_whole(file):
            try:
                clip = to_clip(list(map(Detections.load, files)), video.fps)
            except ValueError as error:
                raise VideoError(f"{video.path}: {error}") from None
            if clip is None:
                write_atomically(file, NOBODY)
            else:
                save_clip(file, replace(clip, layout=estimator.layout, estimator=estimator.name))
        for piece_file in files:
            piece_file.unlink(missing_ok=True)
