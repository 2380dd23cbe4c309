# Predict numbers, with calibrated error bars:
#   python train.py fit --config configs/gp_regression.yaml --data.path FILE --data.target COLUMN
name: gp_regression
model:
  class_path: lit_pso.modules.GPRegression
data:
  class_path: datamodules.RegressionTable
  init_args:
    batch_size: 1024
    eval_batch_size: 1024
trainer:
  log_every_n_steps: 5
  callbacks:
    - class_path: lit_pso.callbacks.GPFigures
