# Predict a label, with calibrated probabilities:
#   python train.py fit --config configs/gp_classification.yaml --data.path FILE --data.target COLUMN
name: gp_classification
model:
  class_path: lit_pso.modules.GPClassification
data:
  class_path: datamodules.ClassificationTable
  init_args:
    batch_size: 1024
    eval_batch_size: 1024
trainer:
  log_every_n_steps: 5
  callbacks:
    - class_path: lit_pso.callbacks.GPFigures
