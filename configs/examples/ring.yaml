# A generator finds all eight Gaussians of a ring.
base: ../generator.yaml
name: ring
data:
  class_path: datamodules.Ring
