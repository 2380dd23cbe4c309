# The score of a thin spiral from 200 samples. TensorBoard shows its vector field:
#   python train.py fit --config configs/examples/score_spiral.yaml
name: score_spiral
model:
  class_path: lit_pso.modules.KernelScore
  init_args:
    estimator: lit_pso.score.NuMethod
data:
  class_path: datamodules.OneArmSpiral
  init_args:
    rows: 200
    held_out_rows: 1000
trainer:
  callbacks:
    - class_path: lit_pso.callbacks.ScoreFigures
