# DeepPDF: the surface is the density itself, raised by least squares over a uniform down density.
name: deep_pdf
model:
  class_path: lit_pso.modules.Density
  init_args:
    instance:
      class_path: lit_pso.pso.DeepPDF
    down:
      class_path: lit_pso.pso.Box
    optimizer:
      class_path: lit_pso.modules.AdamW
      init_args:
        lr: 0.003
        weight_decay: 0.03
    steps: 4000
    smoothing: 0
data:
  class_path: datamodules.Columns
  init_args:
    features: 2
trainer:
  callbacks:
    - class_path: lit_pso.callbacks.DensityFigures
    - class_path: lit_pso.callbacks.KernelAlignment
