"""What the commands that read videos share."""

from pathlib import Path
from typing import Annotated

from typer import Option

EstimatorOption = Annotated[
    str | None, Option(metavar="NAME", help="For videos: mediapipe, or a pose estimator that you registered.")
]
PoseModelOption = Annotated[
    Path | None,
    Option(metavar="FILE", help="For videos: MediaPipe's .task file; else it is downloaded once."),
]
MaxPeopleOption = Annotated[
    int | None,
    Option(min=1, metavar="N", help="For videos: how many people MediaPipe looks for (default 2)."),
]
