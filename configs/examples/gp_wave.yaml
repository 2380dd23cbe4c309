# SOLVE-GP with 6 + 6 points on a curve. TensorBoard shows the parallel and orthogonal parts of f:
#   python train.py fit --config configs/examples/gp_wave.yaml
name: gp_wave
model:
  class_path: lit_pso.modules.GPRegression
  init_args:
    inducing: [6, 6]
    kernel: gpytorch.kernels.RBFKernel
    steps: 200
data:
  class_path: datamodules.Wave
trainer:
  log_every_n_steps: 5
  callbacks:
    - class_path: lit_pso.callbacks.GPFigures
      init_args:
        every_n_steps: 50
