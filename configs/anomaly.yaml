# Outliers: `predict` writes each row's `anomaly_score`, its `p_value` and its `odd_columns`.
#   python train.py fit --config configs/anomaly.yaml --data.path FILE
base: density.yaml
name: anomaly
model:
  class_path: lit_pso.modules.Anomaly
  init_args:
    blur: 2.0
    steps: 300
    down:
      class_path: lit_pso.pso.GaussianMixture
      init_args:
        max_components: 8
    table:
      class_path: lit_pso.pso.MaskedTable
      init_args:
        steps: 1000
