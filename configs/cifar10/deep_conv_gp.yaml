# A deep GP of seven convolutional layers, each hidden one sampled, sized for a CPU.
#   python train.py fit --config configs/cifar10/deep_conv_gp.yaml --data.root data
name: deep_conv_gp
model:
  class_path: lit_pso.modules.DeepConvGP
  init_args:
    mirror: true
    steps: 4500
    validate_every: 1500
data:
  class_path: datamodules.CIFAR10
  init_args:
    val_fraction: 0.04
trainer:
  devices: auto
  callbacks:
    - class_path: lit_pso.callbacks.ConvGPFigures
