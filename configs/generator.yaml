# A network that turns noise into rows like a table's:
#   python train.py fit --config configs/generator.yaml --data.path FILE
name: generator
model:
  class_path: lit_pso.modules.Generator
data:
  class_path: datamodules.Table
trainer:
  callbacks:
    - class_path: lit_pso.callbacks.SampleFigures
    - class_path: lit_pso.callbacks.KernelAlignment
