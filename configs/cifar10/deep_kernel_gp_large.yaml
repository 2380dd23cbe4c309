# The deep kernel GP, wider and trained for longer, for GPUs. The batch is 256 on each device.
#   python train.py fit --config configs/cifar10/deep_kernel_gp_large.yaml --data.root data
base: deep_kernel_gp.yaml
name: deep_kernel_gp_large
model:
  init_args:
    patches: [128, 128, 256, 256, 512, 512, 512]
    pools: [1, 2, 1, 2, 1, 2]
    inducing: [128, 128]
    shift: 3
    epochs: 50
    steps: 10000
data:
  init_args:
    batch_size: 256
