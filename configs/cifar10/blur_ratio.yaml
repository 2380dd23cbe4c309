# A ratio that tells CIFAR-10's images from slightly blurred ones:
#   python train.py fit --config configs/cifar10/blur_ratio.yaml --data.root data
base: ../image_ratio.yaml
name: blur_ratio
data:
  class_path: datamodules.BlurredCIFAR10
