# The density of some columns of a table, given the others:
#   python train.py fit --config configs/conditional_density.yaml --data.path FILE --data.given '[a,b]'
name: conditional_density
model:
  class_path: lit_pso.modules.ConditionalDensity
data:
  class_path: datamodules.Table
trainer:
  callbacks:
    - class_path: lit_pso.callbacks.SampleFigures
    - class_path: lit_pso.callbacks.CalibrationFigures
    - class_path: lit_pso.callbacks.KernelAlignment
