# The ratio of two sets of images, each a folder or an npz file:
#   python train.py fit --config configs/image_ratio.yaml --data.numerator A --data.denominator B
name: image_ratio
model:
  class_path: lit_pso.modules.Ratio
  init_args:
    surface:
      class_path: lit_pso.nets.ConvolutionalSurface
    optimizer:
      class_path: lit_pso.modules.AdamW
      init_args:
        lr: 0.004
        weight_decay: 0.05
    steps: 1000
    epochs: 40
data:
  class_path: datamodules.TwoImageSets
trainer:
  callbacks:
    - class_path: lit_pso.callbacks.RatioFigures
    - class_path: lit_pso.callbacks.KernelAlignment
