# A GP on the features that your own network gives for images. Name what makes the network:
#   python train.py fit --config configs/image_backbone_gp.yaml --data.path FOLDER --model.backbone my.Net
name: image_backbone_gp
model:
  class_path: lit_pso.modules.BackboneGPClassification
data:
  class_path: datamodules.Images
  init_args:
    batch_size: 32
trainer:
  log_every_n_steps: 5
