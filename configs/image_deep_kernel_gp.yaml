# The deep kernel GP on your own images: an npz file, or a folder with a folder per class.
#   python train.py fit --config configs/image_deep_kernel_gp.yaml --data.path IMAGES
# Add --model.mirror true where a mirrored image keeps its class.
name: image_deep_kernel_gp
model:
  class_path: lit_pso.modules.DeepKernelGP
data:
  class_path: datamodules.Images
trainer:
  callbacks:
    - class_path: lit_pso.callbacks.ConvGPFigures
