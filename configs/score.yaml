# The score, grad log q, of a table's rows:
#   python train.py fit --config configs/score.yaml --data.path FILE
# Add `--model.estimator NuMethod` (or Stein, or Tikhonov) for another kernel estimator, or
# `--model SlicedScoreMatching` for a network.
name: score
model:
  class_path: lit_pso.modules.KernelScore
data:
  class_path: datamodules.Table
trainer:
  callbacks:
    - class_path: lit_pso.callbacks.ScoreFigures
