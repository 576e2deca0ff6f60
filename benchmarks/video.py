"""The share of the time outside the estimator, when videos become keypoint files.

    python -m benchmarks.video PHOTOGRAPH

PHOTOGRAPH shows one whole person. It is moved about and filmed at several sizes, with a sensor's noise and a
camera's bit rate. Times are CPU times, so that other work on the machine does not count.
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
from PIL import Image

from astm_fast.data import read_clip
from astm_fast.video import PoseEstimator, PoseOptions, estimate_videos
from astm_fast.video.decoding import Video
from astm_fast.video.estimators import reset

FPS = 30
# Width, height, and megabits a second.
SIZES = ((640, 480, 1.5), (1280, 720, 4), (1920, 1080, 12))


class Timed:
    """Adds up the CPU time of an estimator. It must be the only one that runs."""

    def __init__(self, estimator: PoseEstimator) -> None:
        self.estimator, self.layout, self.seconds = estimator, estimator.layout, 0.0

    def __call__(self, picture: np.ndarray) -> np.ndarray:
        start = time.process_time()
        poses = self.estimator(picture)
        self.seconds += time.process_time() - start
        return poses

    def reset(self) -> None:
        reset(self.estimator)


def film(photograph: Image.Image, path: Path, size: tuple[int, int, float], frames: int) -> np.ndarray:
    """Returns how far the photograph is to the right in each frame."""
    width, height, megabits = size
    scale = 0.8 * min(width / photograph.width, height / photograph.height)
    person = photograph.resize((round(scale * photograph.width), round(scale * photograph.height)))
    shifts = np.rint(0.08 * width * np.sin(np.arange(frames) / 12)).astype(int)
    noise = np.random.default_rng(0).integers(0, 8, (height + frames, width, 3), np.uint8)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FPS, options={"preset": "superfast"})
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.bit_rate = width, height, round(megabits * 1e6)
        for frame, shift in enumerate(shifts):
            picture = Image.new("RGB", (width, height), "grey")
            picture.paste(person, ((width - person.width) // 2 + shift, (height - person.height) // 2))
            noisy = np.minimum(np.asarray(picture), 247) + noise[frame : frame + height]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(noisy)))
        container.mux(stream.encode())
    return shifts


def measure(path: Path, shifts: np.ndarray, options: PoseOptions) -> tuple[float, float, float]:
    """Milliseconds a frame: in all, in the estimator, and in decoding alone."""
    chosen = options.choose()
    timed = Timed(chosen.make())
    start = time.process_time()
    file = estimate_videos([path], replace(chosen, make=lambda: timed, threads=1), quiet=True)[path]
    total = time.process_time() - start

    assert isinstance(file, Path), file
    clip = read_clip(file)
    shoulders = clip.points[0][:, clip.require_layout().neck, 0].mean(axis=1)
    seen = ~np.isnan(shoulders)
    assert seen.mean() > 0.9 and np.corrcoef(shoulders[seen], shifts[seen])[0, 1] > 0.95, "the person is lost"

    start = time.process_time()
    for _ in Video.probe(path).pictures():
        pass
    decoding = time.process_time() - start
    return 1000 * total / len(shifts), 1000 * timed.seconds / len(shifts), 1000 * decoding / len(shifts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photograph", type=Path)
    parser.add_argument("--frames", type=int, default=120)
    parser.add_argument("--max-people", type=int)
    arguments = parser.parse_args()
    photograph = Image.open(arguments.photograph).convert("RGB")
    options = PoseOptions(max_people=arguments.max_people)
    print("| video | estimator, ms a frame | decoding | the rest | outside the estimator |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ASTM_FAST_CACHE"] = folder
        for size in SIZES:
            path = Path(folder, f"{size[1]}.mp4")
            shifts = film(photograph, path, size, arguments.frames)
            total, estimator, decoding = measure(path, shifts, options)
            megabits = 8e-6 * path.stat().st_size * FPS / arguments.frames
            name = f"{size[0]}x{size[1]}, {megabits:.1f} Mbit/s"
            rest = total - estimator - decoding
            print(f"| {name} | {estimator:.1f} | {decoding:.1f} | {rest:.1f} | {1 - estimator / total:.0%} |")


if __name__ == "__main__":
    main()
