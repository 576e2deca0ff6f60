"""A whole run as one module in plain PyTorch, from raw points to answers."""

import torch
from torch import Tensor, nn

from astm_fast.data.pipeline.model_input import repair_batch
from astm_fast.data.pipeline.options import Picture
from astm_fast.data.pipeline.picture import check_takes_picture, to_pixels
from astm_fast.data.pipeline.resampling import FRAMES, model_input_reference
from astm_fast.export.marks import read_points
from astm_fast.export.network import Networks
from astm_fast.export.windows import graph_fps, steps_to_frames
from astm_fast.inference.recognizer import Recognizer
from astm_fast.runs.frame_task import FrameTask
from astm_fast.runs.tasks import check_fps
from astm_fast.runs.windows import by_class


class Pipeline(nn.Module):
    """`Recognizer.predict` in plain PyTorch: raw points (N, M, T, V, C) to probabilities (N, classes).

    With a class for each frame, the points are windows, and the probabilities (N, T, actions + 1).
    A graph cannot raise, so a clip with nobody in it gets NaN.

    Args:
        recognizer: the run, which must have come from a checkpoint.
        all_outputs: give the tuple of probabilities, familiarity and embedding instead, and then the
            phases if the run has them.
        fps, picture: of all the points that it will be given, as for `Recognizer.predict`.

    Example:
        >>> from astm_fast import Recognizer
        >>> recognizer, points = Recognizer.load("run"), torch.from_numpy(np.load("wave.npy"))
        >>> probabilities = Pipeline(recognizer)(points[None, None])
        >>> recognizer.classes[probabilities.argmax()]
        'wave'
    """

    def __init__(
        self,
        recognizer: Recognizer,
        all_outputs: bool = False,
        *,
        fps: float | None = None,
        picture: Picture | None = None,
    ) -> None:
        super().__init__()
        self.run, self.all_outputs = recognizer.checkpoint, all_outputs
        check_fps(fps)
        if fps and self.run.task.per_frame:
            raise ValueError("a window lasts as long as the run's own, so --frames gives its rate, not --fps")
        self.fps, self.picture = fps, check_takes_picture(self.run.preprocessing, picture)
        self.networks = Networks(recognizer)
        names = ("probabilities", "familiarity", "embedding", "phases")
        self.outputs = names[: 3 + self.run.has_phases if all_outputs else 1]
        self.eval()

    def forward(self, points: Tensor) -> Tensor | tuple[Tensor, ...]:
        run, layout, preprocessing = self.run, self.run.layout, self.run.preprocessing
        points, fps = read_points(points, run), graph_fps(run, points.shape[2], self.fps)
        if self.picture:
            points = to_pixels(points, preprocessing.dims, self.picture)
        repaired, windows = repair_batch(points, layout, preprocessing, fps=fps)
        x = model_input_reference(repaired, windows, None, layout, preprocessing, self.networks.streams)
        logits, familiarity, embeddings = self.networks.by_member(x)
        probabilities, bodies = logits.softmax(1), repaired[:, 0, :, :, : preprocessing.dims]
        usual = torch.ones_like(familiarity, dtype=torch.bool)
        if run.posture and (self.all_outputs or run.task.per_frame):
            usual = run.posture.reasons(bodies, windows[:, FRAMES], layout) == 0
        familiarity = torch.where(usual, familiarity, 0)
        task, phases = run.task, []
        if isinstance(task, FrameTask):
            to_frames = probabilities.new_tensor(steps_to_frames(run, points.shape[2]))
            probabilities = torch.where(
                usual[:, None, None],
                to_frames @ probabilities.transpose(1, 2),
                probabilities.new_tensor(task.background),
            )
            phases = [probabilities[..., :-1].unflatten(2, (len(task.actions), -1))]
            probabilities = by_class(probabilities, len(task.actions))
            familiarity = 1 - probabilities[..., -1]

        outputs = [probabilities, familiarity, torch.cat(embeddings, 1), *phases][: len(self.outputs)]
        nobody = bodies[..., 0].isnan().flatten(1).all(1)
        outputs = [torch.where(nobody.reshape(-1, *[1] * (y.ndim - 1)), torch.nan, y) for y in outputs]
        return tuple(outputs) if self.all_outputs else outputs[0]
