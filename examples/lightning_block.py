"""Train ASTM-Net with a block of your own in a Lightning loop, and save it as a run. It needs `lightning`.

python examples/lightning_block.py my_folder --out run      # without a folder, on synthetic clips
astm-fast predict run clip.npy --import examples/lightning_block.py
"""

import argparse

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from astm_fast import Layout, register_model
from astm_fast.data import open_dataset
from astm_fast.data.synthetic import synthetic_clips
from astm_fast.models import ASTMNet
from astm_fast.training import make_run


class JointGate(nn.Module):
    """Weighs each joint by its mean over the clip. A block takes (bodies, frames, joints, channels)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.score = nn.Linear(channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * 2 * self.score(x.mean(1, keepdim=True)).sigmoid()


# A run holds no code, so it finds its model again by this function's name.
@register_model
def gated(num_class: int, num_person: int, in_channels: int, graph: Layout) -> nn.Module:
    model = ASTMNet(num_class, num_person=num_person, graph=graph, in_channels=in_channels, widths=(32, 64))
    model.blocks.insert(1, JointGate(32))  # the blocks on either side keep their fused kernels
    return model


class Classifier(lightning.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        x, labels = batch  # x is (clips, channels, frames, joints, people)
        loss = F.cross_entropy(self.model(x), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a model with a block of your own in Lightning.")
    parser.add_argument("data", nargs="?", help="a folder of labelled clips")
    parser.add_argument("--out", default="run", help="the run's folder")
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    clips = arguments.data or synthetic_clips()
    data = open_dataset(clips, "train", frames=16, streams="joint+joint_motion", augment=True)
    model = gated(len(data.classes), data.num_person, data.channels, data.layout)

    trainer = lightning.Trainer(
        max_epochs=arguments.epochs, devices=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(Classifier(model), DataLoader(data, batch_size=16, shuffle=True))

    run = make_run(model, data, arguments.out, name="gated")
    print(f"Test accuracy: {run.scores()['test']['top1']:.1%}")


if __name__ == "__main__":
    main()
