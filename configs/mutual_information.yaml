# The mutual information between some columns of a table and the others:
#   python train.py fit --config configs/mutual_information.yaml --data.path FILE --data.given '[a,b]'
name: mutual_information
model:
  class_path: lit_pso.modules.MutualInformation
  init_args:
    epochs: 150 # Each pass brings new down samples, so it overfits later than a ratio.
data:
  class_path: datamodules.Table
  init_args:
    dequantise: false
trainer:
  callbacks:
    - class_path: lit_pso.callbacks.RatioFigures
    - class_path: lit_pso.callbacks.KernelAlignment
