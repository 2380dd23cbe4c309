# One layer, SVGP with 2K points.
base: published_1layer_solve.yaml
name: published_1layer_svgp_double
model:
  init_args:
    inducing: [[2000]]
