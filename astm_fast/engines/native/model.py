"""A recorded model, from model input to logits and embeddings."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from astm_fast.bindings.int8 import Quantised
from astm_fast.bindings.program import Program
from astm_fast.engines.native import processor
from astm_fast.engines.native.features import FeatureKernel
from astm_fast.engines.native.reading import (
    MAX_FLOATS,
    VERSION,
    OtherRelease,
    Weights,
    read_program,
    read_shape,
)
from astm_fast.layouts import Layout


class NativeModel:
    """A model on the C++ kernels and NumPy alone. Threads may share it.

    Args:
        program: the JSON data that `engines.recorder.record_model` gave. It need not be trusted: all of it
            is checked before any kernel runs, and a fault raises `ValueError`.
        weights: the float32 arrays and `Quantised` weights that came with it. They are not copied.

    Attributes:
        input_shape: `(C, T, V, M)` of one clip.
        logits_shape: `(classes,)`, or with a frame head `(classes, frames)`.
        embedding_width: the numbers in a clip's embedding.

    Example:
        >>> model = NativeModel(*record_model(astm_fast.create_model("astmnet", num_class=5), frames=64))
        >>> logits, embeddings = model(np.ones((2, *model.input_shape), np.float32))
        >>> logits.shape, embeddings.shape
        ((2, 5), (2, 256))
    """

    def __init__(self, program: Mapping[str, Any], weights: Mapping[str, np.ndarray | Quantised]) -> None:
        processor.kernels()  # their absence is no fault of the recording
        checked = Weights(weights)
        try:
            if program["version"] != VERSION:
                raise OtherRelease(f"its recording has version {program['version']!r:.20}, not {VERSION}")
            self.input_shape = read_shape(program["input_shape"], 4)
            self._networks = [_Network(network, self.input_shape, checked) for network in program["networks"]]
            if len({network.logits_shape for network in self._networks}) != 1:
                raise ValueError("it needs one or more networks, with logits of one shape")
        except OtherRelease:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"the recorded model is damaged: {cause}") from None
        checked.pack()
        self.logits_shape = self._networks[-1].logits_shape
        self.embedding_width = self._networks[-1].embedding_width

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Logits `(N, *logits_shape)` and embeddings `(N, embedding_width)` of `x`, `(N, *input_shape)`.

        Of several networks, as EMS-AGCN has, the embedding is the last one's.
        """
        if x.shape[1:] != self.input_shape:
            raise ValueError(f"expected clips of shape (C, T, V, M) = {self.input_shape}, not {x.shape[1:]}")
        x = np.require(x, np.float32, ["C", "ALIGNED"])
        answers = [network(x) for network in self._networks]
        return functools.reduce(np.add, (logits for logits, _ in answers)), answers[-1][1]


class _Network:
    """An input norm, blocks and a head, as `reading` describes them."""

    def __init__(
        self, description: Mapping[str, Any], input_shape: tuple[int, ...], weights: Weights
    ) -> None:
        self.features, streams = None, description["streams"]
        if streams is not None:
            layout = Layout.from_dict(streams["layout"])
            self.features = FeatureKernel(layout, streams["names"], bool(streams["scored"]), input_shape)
        self.shape = channels, frames, joints, people = (
            self.features.out_shape if self.features else input_shape
        )
        self.scale, self.shift = (
            weights.shaped(description[name], (people, 1, joints, channels)) for name in ("scale", "shift")
        )
        self.blocks, self.head = (read_program(description[name], weights) for name in ("blocks", "head"))
        self.factor = np.float32(float(description["factor"]))

        widths = [slot.shape[3] for slot in self.blocks.inputs]
        _expect("the blocks' inputs", self.blocks.inputs, [(1, frames, joints, width) for width in widths])
        if sum(widths) != channels:
            raise ValueError(f"its blocks read {sum(widths)} channels, not {channels}")
        self.splits = [slice(end - width, end) for end, width in zip(np.cumsum(widths), widths, strict=True)]
        _, steps, _, width = self.blocks.result.shape
        classes = self.head.result.shape[3]
        _expect("the blocks' result", [self.blocks.result], [(1, steps, self.blocks.result.shape[2], width)])
        _expect("the head's input", self.head.inputs, [(1, steps, 1, width)])
        self.spread = None if description["spread"] is None else weights[description["spread"]]
        _expect(
            "the head's result", [self.head.result], [(1, 1 if self.spread is None else steps, 1, classes)]
        )
        if self.spread is not None:
            weights.shaped(description["spread"], (steps, self.spread.shape[-1]))
        self.logits_shape = (classes,) if self.spread is None else (classes, self.spread.shape[1])
        self.embedding_width = steps * width
        if (
            max(math.prod(self.shape), people * self.embedding_width, math.prod(self.logits_shape))
            > MAX_FLOATS
        ):
            raise ValueError("one clip would take more memory than any model needs")

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.features:
            x = self.features(x)
        pooled = self._each_person(x)
        pooled = pooled[:, 0] if x.shape[4] == 1 else pooled.mean(1)
        logits = self.factor * _run(self.head, [pooled[:, :, None]])
        # Not a matrix product, whose BLAS threads would compete with the kernels'.
        logits = logits[:, 0] if self.spread is None else np.einsum("nsc,st->nct", logits, self.spread)
        return logits, pooled.reshape(len(x), self.embedding_width)

    def _each_person(self, x: np.ndarray) -> np.ndarray:
        """The features of `x`, `(N, M, steps, width)`. An absent person takes the one kept for that slot."""
        if x.shape[4] == 1 or (present := x.any((1, 2, 3))).all():
            return self._all_bodies(x)
        features = np.repeat(self._nobody, len(x), 0)
        features[present] = self._through_blocks(self._normalised(x)[present])
        return features

    @functools.cached_property
    def _nobody(self) -> np.ndarray:
        return self._all_bodies(np.zeros((1, *self.shape), np.float32))

    def _all_bodies(self, x: np.ndarray) -> np.ndarray:
        bodies = self._normalised(x)
        features = self._through_blocks(bodies.reshape(-1, *bodies.shape[2:]))
        return features.reshape(*bodies.shape[:2], *features.shape[1:])

    def _normalised(self, x: np.ndarray) -> np.ndarray:
        """From `(N, C, T, V, M)` to `(N, M, T, V, C)`, through the input norm."""
        bodies = x.transpose(0, 4, 2, 3, 1).copy()
        bodies *= self.scale
        bodies += self.shift
        return bodies

    def _through_blocks(self, bodies: np.ndarray) -> np.ndarray:
        inputs = [bodies[..., channels] for channels in self.splits]
        return _run(self.blocks, inputs)


def _expect(what: str, slots: Sequence[Any], shapes: list[tuple[int, ...]]) -> None:
    if (found := [slot.shape for slot in slots]) != shapes:
        raise ValueError(f"{what} must have the shapes {shapes}, not {found}")


def _run(program: Program, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """The program's result for each of N bodies, as its mean over the joints: `(N, steps, channels)`."""
    count = len(inputs[0])
    _, steps, joints, channels = program.result.shape
    sums = np.empty((count, steps, channels), np.float32)
    done = 0
    while done < count:
        threads = processor.threads_for(program)
        # A body for each thread, unless that would leave half of them idle: then they share one.
        copies = min(count - done, threads) if 2 * (count - done) > threads else 1
        group, workspaces = slice(done, done + copies), processor.workspaces(copies, program.size)
        for slot, bodies in zip(program.inputs, inputs, strict=True):
            program.view(workspaces, slot)[:, 0] = bodies[group]
        processor.run(program, workspaces, threads)
        np.add.reduce(program.view(workspaces, program.result)[:, 0], 2, out=sums[group])
        done += copies
    return sums / np.float32(joints)
