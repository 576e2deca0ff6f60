"""The gradient of a bias that differs from joint to joint, as one does that has passed through a graph."""

from typing import Any, NamedTuple

from torch import Tensor

from astm_fast.backends import plain
from astm_fast.backends.cpu_guard import guard
from astm_fast.backends.primitive import Backend, empty_floats, primitive
from astm_fast.kernels.interface import Gradient


@primitive("joint_sums", triton="joint_sums")
class JointSums(NamedTuple):
    """The gradient's sum over the bodies and frames, `(1, V, C)` in float32."""

    grad: Gradient
    bodies: Tensor | None

    def run(self, backend: Backend) -> Tensor:
        out = empty_floats(backend, self.grad.grad, (1, *self.grad.grad.shape[2:]))
        backend.fill(self, out)
        return out

    def reference(self) -> plain.Results:
        return [plain.gradient_value(self.grad, self.bodies).sum((0, 1))[None]]

    def on_cpu(self, kernels: Any, out: Tensor) -> None:
        shape = self.grad.grad.shape
        kernels.joint_sums(
            guard.batch_struct(shape, self.bodies),
            shape[3],
            guard.gradient_struct(self.grad, shape),
            guard.given("out", out, (1, *shape[2:])),
        )
