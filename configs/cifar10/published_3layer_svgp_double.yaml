# Three layers, SVGP with twice the points.
base: published_3layer_solve.yaml
name: published_3layer_svgp_double
model:
  init_args:
    inducing: [[768], [768], [2000]]
