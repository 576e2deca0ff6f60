"""The accuracy tables' peer: aeon's MiniRocket with a ridge classifier, on our joints and bones.

    python -m benchmarks.minirocket DATA [--seed 0]

It needs `pip install aeon`, and prints its test scores as JSON, under the keys of `evaluate --json`.
"""

import argparse
import json

import numpy as np
import torch

from astm_fast.data import ReadOptions
from astm_fast.data.datasets import open_data
from astm_fast.data.pipeline.batches import Batcher
from astm_fast.data.pipeline.preprocessing import Preprocessing

FRAMES = 48


def main() -> None:
    from aeon.classification.convolution_based import MiniRocketClassifier  # an optional peer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    store = open_data(options.data, ReadOptions())
    train, test = store.splits["train"], store.splits["test"]
    batcher = Batcher(store, Preprocessing.for_store(store, train, frames=FRAMES), "joint+bone")

    def series(clips: np.ndarray) -> np.ndarray:
        """(N, channels, frames), as aeon takes them."""
        return batcher(torch.from_numpy(clips)).movedim(2, -1).flatten(1, 3).numpy()

    taught = series(train)
    moving = np.ptp(taught, axis=(0, 2)) > 0  # the root's bone, for one, is always 0
    peer = MiniRocketClassifier(random_state=options.seed).fit(taught[:, moving], store.labels[train])
    right = peer.predict(series(test)[:, moving]) == store.labels[test]
    fresh = ~np.isin(store.digests[test], store.digests[train])
    print(json.dumps({"top1": right.mean(), "duplicate_free": {"top1": right[fresh].mean()}}))


if __name__ == "__main__":
    main()
