# The encoder and sketch of mige.yaml, trained through a critic with PSO's logistic loss.
base: mige.yaml
name: pso_infomax
model:
  class_path: lit_pso.modules.CriticInfoMax
