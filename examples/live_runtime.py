"""Follow a camera, and say when each action starts and ends. It runs on the runtime, without PyTorch.

astm-fast export run --out model.astm                       # where you trained
python examples/live_runtime.py model.astm 0                # camera 0, with `./runtime[video]`
python examples/live_runtime.py model.astm recording.npy    # or replay a keypoint file
"""

import argparse
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from astm_fast import Recognizer
from astm_fast.inference import Event, Stream
from astm_fast.video import Camera, PoseOptions


def announce(events: Iterable[Event]) -> None:
    """Count, log or switch something on here."""
    for event in events:
        print(f"frame {event.frame}: {event.label} {event.kind} ({event.confidence:.0%})", flush=True)


def follow(stream: Stream, frames: Iterable[np.ndarray]) -> None:
    """Each frame is (people, joints, channels), from any pose estimator."""
    with suppress(KeyboardInterrupt):
        for poses in frames:
            stream.push(poses)
            announce(stream.events)
    announce(stream.close())


def main() -> None:
    parser = argparse.ArgumentParser(description="Say when each action starts and ends.")
    parser.add_argument("model", help="an .astm export")
    parser.add_argument("source", help="a camera's number, or a keypoint file")
    arguments = parser.parse_args()

    recognizer = Recognizer.load(arguments.model)
    if arguments.source.isdecimal():
        # A model is at its best on the poses of the estimator that it learnt from.
        options = PoseOptions(trained_with=recognizer.checkpoint.reading.get("estimator"))
        with Camera(arguments.source, options) as camera:
            follow(recognizer.stream(layout=camera.layout, scored=True, fps=camera.fps), camera)
    else:
        clip = recognizer.read(arguments.source)
        follow(recognizer.stream(scored=clip.scored, fps=clip.fps), clip.points.swapaxes(0, 1))


if __name__ == "__main__":
    main()
