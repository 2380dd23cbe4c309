# One layer, SVGP with 1.6K points, whose step costs what SOLVE-GP's does.
base: published_1layer_solve.yaml
name: published_1layer_svgp_equal_cost
model:
  init_args:
    inducing: [[1600]]
