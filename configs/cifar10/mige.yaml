# Features learnt without labels by MIGE, and a classifier on each frozen layer:
#   python train.py fit --config configs/cifar10/mige.yaml --data.root data
# Add `--model.steps 0` for the untrained encoder.
name: mige
model:
  class_path: lit_pso.modules.MIGE
data:
  class_path: datamodules.CIFAR10
  init_args:
    batch_size: 256
trainer:
  devices: auto
