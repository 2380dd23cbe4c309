# PSO carves a two-armed spiral out of one Gaussian. `make demo` runs this.
name: demo
model:
  class_path: lit_pso.modules.Density
  init_args:
    down:
      class_path: lit_pso.pso.Gaussian
    surface:
      class_path: lit_pso.nets.BlockDiagonalSurface
      init_args:
        amplitude: 0.5
    optimizer:
      class_path: lit_pso.modules.AdamW
      init_args:
        weight_decay: 0.03
    steps: 8000
data:
  class_path: datamodules.Spiral
trainer:
  callbacks:
    - class_path: lit_pso.callbacks.DensityFigures
      init_args:
        every_n_steps: 800
    - class_path: lit_pso.callbacks.KernelAlignment
