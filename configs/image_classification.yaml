# The convolutional GP on your own small images: an npz file, or a folder with a folder per class.
#   python train.py fit --config configs/image_classification.yaml --data.path IMAGES
name: image_classification
model:
  class_path: lit_pso.modules.ConvGP
  init_args:
    patches: 768
data:
  class_path: datamodules.Images
  init_args:
    batch_size: 1000
trainer:
  callbacks:
    - class_path: lit_pso.callbacks.ConvGPFigures
