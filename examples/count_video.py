"""Count the repetitions of any exercise in a video, with no training. It needs `astm-fast[video]`.

python examples/count_video.py squats.mp4 --out counted.mp4
"""

import argparse
import math

from astm_fast import find_repetitions
from astm_fast.inference import Segment
from astm_fast.video import PoseOptions, read_video, write_overlay


def main() -> None:
    parser = argparse.ArgumentParser(description="Count the repetitions in a video.")
    parser.add_argument("video")
    parser.add_argument("--out", help="write the video again, with the skeleton and the count drawn on it")
    parser.add_argument("--estimator", help="in place of MediaPipe, one that you register in this file")
    arguments = parser.parse_args()

    # The poses are estimated once, and come from a cache after that.
    clip = read_video(arguments.video, PoseOptions(estimator=arguments.estimator))
    repetitions = find_repetitions(clip)

    print(f"{len(repetitions)} repetitions")
    widest = max((one.distance for one in repetitions), default=0)
    for one in repetitions:
        times = f"{one.start_seconds:.1f} to {one.end_seconds:.1f} s"
        print(f"{one.count:3}  {times}, {one.distance / widest:.0%} of the widest movement")

    if arguments.out:
        # A caption with no confidence shows its label alone.
        captions = [Segment(one.start, one.end, str(one.count), math.nan) for one in repetitions]
        write_overlay(arguments.video, clip, captions, arguments.out)


if __name__ == "__main__":
    main()
