# A one-layer convolutional GP in closed form: our best recipe for a CPU.
#   python train.py fit --config configs/cifar10/conv_gp.yaml --data.root data
name: conv_gp
checkpoint_minutes: 30  # One in mid-pass needs a solve, and holds gigabytes of sums.
model:
  class_path: lit_pso.modules.ConvGP
data:
  class_path: datamodules.CIFAR10
  init_args:
    val_fraction: 0.04
    batch_size: 1000
trainer:
  devices: auto
  callbacks:
    - class_path: lit_pso.callbacks.ConvGPFigures
