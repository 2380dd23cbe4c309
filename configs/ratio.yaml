# The ratio of two tables' densities, their divergences, and weights for covariate shift:
#   python train.py fit --config configs/ratio.yaml --data.numerator FILE --data.denominator FILE
name: ratio
model:
  class_path: lit_pso.modules.Ratio
data:
  class_path: datamodules.TwoTables
trainer:
  callbacks:
    - class_path: lit_pso.callbacks.RatioFigures
    - class_path: lit_pso.callbacks.KernelAlignment
