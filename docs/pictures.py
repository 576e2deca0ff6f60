"""Draws the README's animation and two of the guides' pictures into docs/images, from synthetic skeletons.

Every label and count in them is the library's own answer: the script trains a small run first.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont
from sample_data import FPS, squats

from astm_fast import Recognizer, RepetitionCounter, find_repetitions, train
from astm_fast.data import Clip, as_clip
from astm_fast.data.synthetic import synthetic_recordings
from astm_fast.report import skeletons
from astm_fast.report.style import font_file

IMAGES = Path(__file__).parent / "images"
SECONDS, EVERY = 11, 2
# In pixels. A frame is drawn FINER times as large and then shrunk, which smooths its lines.
WIDTH, HEIGHT, FIGURE, FINER = 350, 270, 180, 2
INK, FAINT, PANEL, MARK = "#1d2329", "#687078", "#f3f6f9", "#2a7f62"


def live_labels(recognizer: Recognizer, clip: Clip) -> Iterator[str]:
    stream = recognizer.stream()
    for pose in clip.points[0]:
        answers = stream.push(pose).values()
        yield "".join(f"{answer.label}  {answer.confidence:.0%}" for answer in answers)


def live_counts(clip: Clip) -> Iterator[str]:
    counter, count = RepetitionCounter(fps=FPS, layout=clip.layout), 0
    for pose in clip.points[0]:
        count += len(counter.push(pose))
        yield f"{count} repetition{'s' * (count != 1)}"


def panels(title: str, clip: Clip, captions: Iterator[str]) -> Iterator[Image.Image]:
    """A picture for each frame that is shown. The view follows the hips."""
    small, large = (ImageFont.truetype(font_file(""), size * FINER) for size in (14, 22))
    bones = skeletons.bones_by_side(clip.layout)
    centred = clip.points - clip.points[:, :, :1] * (1, 0, 1)
    flat = skeletons.flatten(as_clip(centred, clip.layout), turn=0.15) * FIGURE + ((WIDTH - FIGURE) / 2, 40)
    for frame, caption in list(enumerate(captions))[: round(SECONDS * FPS) : EVERY]:
        picture = Image.new("RGB", (WIDTH * FINER, HEIGHT * FINER), PANEL)
        pen = ImageDraw.Draw(picture)
        pen.text((picture.width / 2, 22 * FINER), title, FAINT, small, "mm")
        skeletons.draw_bones(pen, flat[:, frame] * FINER, bones, 4 * FINER)
        head = flat[0, frame, clip.layout.joints.index("head")] * FINER
        pen.ellipse([*(head - 9 * FINER), *(head + 9 * FINER)], skeletons.SIDE_COLOURS["middle"])
        pen.text((picture.width / 2, (HEIGHT - 28) * FINER), caption, INK, large, "mm")
        yield picture.reduce(FINER)


def animation(recognizer: Recognizer, recording: Clip) -> bytes:
    exercise = as_clip(squats(SECONDS), "kinect20")
    left = panels("Name actions live, with a trained run", recording, live_labels(recognizer, recording))
    right = panels("Count any exercise, with no training", exercise, live_counts(exercise))
    frames = [Image.fromarray(np.hstack(pair)) for pair in zip(left, right, strict=True)]
    palette = frames[len(frames) // 2].quantize(10, Image.Quantize.MAXCOVERAGE)
    frames = [frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames]
    return skeletons.encode_gif(frames, 70)


def repetitions_figure() -> Figure:
    points = squats()
    figure = Figure(figsize=(7.2, 1.9), layout="constrained")
    axes = figure.subplots()
    axes.plot(np.arange(len(points)) / FPS, points[:, 0, 1] - points[..., 1].min(), color=INK)
    for found in find_repetitions(points, fps=FPS, layout="kinect20"):
        start, end = found.start_seconds, found.end_seconds
        axes.axvspan(start + 0.02, end - 0.02, color=MARK, alpha=0.2, linewidth=0)
        axes.text((start + end) / 2, 0.8, found.count, ha="center", transform=axes.get_xaxis_transform())
    axes.set(xlabel="seconds", ylabel="hips' height, m")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def timeline_figure(rows: dict[str, list[tuple[int, int, str]]]) -> Figure:
    figure = Figure(figsize=(8.4, 1.6), layout="constrained")
    axes = figure.subplots()
    classes = sorted({label for actions in rows.values() for *_, label in actions})
    for name, actions in rows.items():
        for start, end, label in actions:
            colour = f"C{classes.index(label)}"
            bar = axes.barh(name, (end - start) / FPS, left=start / FPS, color=colour, alpha=0.4)
            axes.bar_label(bar, [label.replace(" ", "\n")], label_type="center", fontsize=8)
    axes.set(xlabel="seconds", xlim=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    return figure


def main() -> None:
    store = synthetic_recordings(train=12, test=1)
    with tempfile.TemporaryDirectory() as folder:
        recognizer = Recognizer.load(train(store, folder, quiet=True, epochs=15))
    unseen = store[len(store) - 1]
    (IMAGES / "demo.gif").write_bytes(animation(recognizer, unseen))
    repetitions_figure().savefig(IMAGES / "repetitions.png")
    found = [(action.start, action.end, action.label) for action in recognizer.timeline(unseen)]
    timeline_figure({"found": found, "true": store.annotations[-1].actions}).savefig(IMAGES / "timeline.png")


if __name__ == "__main__":
    main()
