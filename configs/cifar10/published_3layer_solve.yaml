# Three layers, SOLVE-GP in each.
base: published_1layer_solve.yaml
name: published_3layer_solve
model:
  init_args:
    inducing: [[384, 384], [384, 384], [1000, 1000]]
    patch_sizes: [5, 4, 5]
    strides: [1, 2, 1]
    channels: [10, 10]
    lengthscales: [5, 5, 5]
    outputscales: [5, 5, 5]
