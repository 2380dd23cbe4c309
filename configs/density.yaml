# The density of a table's rows:
#   python train.py fit --config configs/density.yaml --data.path FILE
name: density
model:
  class_path: lit_pso.modules.Density
data:
  class_path: datamodules.Table
trainer:
  callbacks:
    - class_path: lit_pso.callbacks.DensityFigures
    - class_path: lit_pso.callbacks.KernelAlignment
