# A density that is blurred to rank outliers: the lowest `log_density` is the oddest row.
#   python train.py fit --config configs/anomaly.yaml --data.path FILE
base: density.yaml
name: anomaly
model:
  class_path: lit_pso.modules.Density
  init_args:
    blur: 2.0
    steps: 300
    down:
      class_path: lit_pso.pso.GaussianMixture
      init_args:
        max_components: 8
