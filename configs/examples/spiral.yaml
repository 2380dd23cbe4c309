# A two-armed spiral whose true density is known, so `val/lsqr` shows the error of the fit:
#   python train.py fit --config configs/examples/spiral.yaml
name: spiral
model:
  class_path: lit_pso.modules.Density
data:
  class_path: datamodules.Spiral
trainer:
  callbacks:
    - class_path: lit_pso.callbacks.DensityFigures
    - class_path: lit_pso.callbacks.KernelAlignment
