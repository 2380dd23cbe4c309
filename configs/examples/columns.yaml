# Five modes along each of eight axes, 390,625 in all, carved out of a box.
name: columns
model:
  class_path: lit_pso.modules.Density
  init_args:
    down:
      class_path: lit_pso.pso.Box
      init_args:
        margin: 0.02
    optimizer:
      class_path: lit_pso.modules.AdamW
      init_args:
        weight_decay: 0.03
    steps: 12000
    smoothing: 0
data:
  class_path: datamodules.Columns
trainer:
  callbacks:
    - class_path: lit_pso.callbacks.DensityFigures
    - class_path: lit_pso.callbacks.KernelAlignment
