"""`gp_classification.yaml` on DINOv2's features of CIFAR-10, beside logistic regression.

python -m benchmarks.gp_embeddings

It needs `pip install transformers`. Images are enlarged to 56 pixels, which is quick and not sharp.
"""

import time
from pathlib import Path

import torch
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import accuracy_score, log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.nn.functional import interpolate

from benchmarks.fitting import DATA, fit, tested
from datamodules import CIFAR10
from lit_pso.data import Batch, TensorData

IMAGES, KEPT = 6000, Path("runs/dinov2_features.pt")


@torch.no_grad()
def features() -> tuple[Tensor, Tensor]:
    """The features and labels, computed once."""
    if not KEPT.exists():
        from transformers import AutoModel

        net, rows = (
            AutoModel.from_pretrained("facebook/dinov2-small"),
            CIFAR10(DATA).split("train")[:IMAGES],
        )
        parts = (
            interpolate((x / 255 - 0.45) / 0.225, 56, mode="bicubic") for x in rows.x.split(100)
        )
        KEPT.parent.mkdir(exist_ok=True)
        torch.save((torch.cat([net(x).pooler_output for x in parts]), rows.y), KEPT)
    x, y = torch.load(KEPT)
    return x, y


if __name__ == "__main__":
    data = TensorData(*features(), val_fraction=0.07, test_fraction=1 / 3, batch_size=1024)
    model, seconds = fit("gp_classification", data, 0)
    print(f"ours, {seconds:.0f} s:", tested(model, data), model.verdict.notes, flush=True)
    train, test = Batch.cat([data.split("train"), data.split("val")]), data.split("test")
    start = time.process_time()
    peer = make_pipeline(
        StandardScaler(),
        LogisticRegressionCV(
            Cs=[1e-3, 3e-3, 0.01, 0.03, 0.1], cv=3, scoring="neg_log_loss", max_iter=300
        ),
    )
    peer.fit(train.x, train.y)
    seconds, accuracy = time.process_time() - start, accuracy_score(test.y, peer.predict(test.x))
    log_likelihood = -log_loss(test.y, peer.predict_proba(test.x))
    print(f"logistic regression, {seconds:.0f} s: {accuracy:.4f}, {log_likelihood:.4f}")
