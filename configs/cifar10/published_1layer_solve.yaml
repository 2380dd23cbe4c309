# The published protocol (Shi, Titsias and Mnih, 2020), for a GPU: one layer, SOLVE-GP, 1K + 1K.
# The other published_*.yaml overlay this one. The batch is 64 on each device, so on several, divide
# --data.batch_size by their number.
name: published_1layer_solve
model:
  class_path: lit_pso.modules.DeepConvGP
  init_args:
    patch_sizes: [5]
    strides: [1]
    channels: []
    inducing: [[1000, 1000]]
    lengthscales: [5]
    outputscales: [5]
    position_lengthscale: 3
    in_pixels: true
    jitter: 1.0e-6
    hidden_start: 1.0e-5
    learn_mean: false
    hidden_mean: centre
    whiten: false
    covariance: full
    likelihood:
      class_path: lit_pso.gp.RobustMaxLikelihood
    steps: 270000  # 384 passes over 45,000 images
    validate_every: 5000
    lr: 0.003
    natural_lr: null
    decay_every: 50000
    test_samples: 5
    calibrate: false
    float32_sums: true  # Kuf and the prior variance reach the Triton kernels. The rest is float64.
data:
  class_path: datamodules.CIFAR10
  init_args:
    batch_size: 64
    eval_batch_size: 64
trainer:
  devices: auto
  precision: 64-true
  callbacks:
    - class_path: lit_pso.callbacks.ConvGPFigures
