# The recipe of cifar10/mige.yaml on CIFAR-100:
#   python train.py fit --config configs/cifar100/mige.yaml --data.root data
name: mige_cifar1000
model:
  class_path: lit_pso.modules.MIGE
data:
  class_path: datamodules.CIFAR100
  init_args:
    batch_size: 256
trainer:
  devices: auto
