# Three layers, SVGP.
base: published_3layer_solve.yaml
name: published_3layer_svgp
model:
  init_args:
    inducing: [[384], [384], [1000]]
