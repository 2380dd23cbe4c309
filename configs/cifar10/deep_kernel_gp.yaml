# One GP on a deep convolutional kernel: our best recipe for a CPU.
#   python train.py fit --config configs/cifar10/deep_kernel_gp.yaml --data.root data
name: deep_kernel_gp
model:
  class_path: lit_pso.modules.DeepKernelGP
  init_args:
    mirror: true
data:
  class_path: datamodules.CIFAR10
  init_args:
    val_fraction: 0.04
trainer:
  devices: auto
  callbacks:
    - class_path: lit_pso.callbacks.ConvGPFigures
