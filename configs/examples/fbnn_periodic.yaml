# A functional BNN whose periodic prior carries 2 sin(4 x) from 20 points in [-2, 2] out to [-5, 5]:
#   python train.py fit --config configs/examples/fbnn_periodic.yaml
name: fbnn_periodic
model:
  class_path: lit_pso.modules.FunctionalBNN
  init_args:
    margin: 1.0
    prior:
      class_path: lit_pso.priors.GPPrior
      init_args:
        kernel:
          class_path: lit_pso.gp.SumKernel
          init_args:
            parts:
              - class_path: gpytorch.kernels.PeriodicKernel
              - class_path: gpytorch.kernels.RBFKernel
data:
  class_path: datamodules.Periodic
trainer:
  callbacks:
    - class_path: lit_pso.callbacks.FunctionalBNNFigures
