# MIGE on a linear projection of the pixels, as its paper has it.
base: mige.yaml
name: mige_projection
model:
  init_args:
    sketch: lit_pso.nets.RandomProjection
    mirror: true
