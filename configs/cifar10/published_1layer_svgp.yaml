# One layer, SVGP with 1K points.
base: published_1layer_solve.yaml
name: published_1layer_svgp
model:
  init_args:
    inducing: [[1000]]
