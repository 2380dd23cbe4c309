# Predict a number with a Bayesian network whose prior is a GP:
#   python train.py fit --config configs/functional_bnn.yaml --data.path FILE --data.target COLUMN
# Add `--model.prior PiecewisePrior` for a prior that can only be sampled.
name: functional_bnn
model:
  class_path: lit_pso.modules.FunctionalBNN
data:
  class_path: datamodules.RegressionTable
  init_args:
    batch_size: 64
trainer:
  callbacks:
    - class_path: lit_pso.callbacks.FunctionalBNNFigures
