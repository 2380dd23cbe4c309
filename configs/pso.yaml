# PSO with nothing added: a network learns the log-density of a table's rows, against a Gaussian.
#   python train.py fit --config configs/pso.yaml --data.path FILE
name: pso
model:
  class_path: lit_pso.modules.PSO
  init_args:
    instance:
      class_path: lit_pso.pso.NCE
    down:
      class_path: lit_pso.pso.Gaussian
    standardise: true
    steps: 3000
data:
  class_path: datamodules.Table
trainer:
  callbacks:
    - class_path: lit_pso.callbacks.KernelAlignment
