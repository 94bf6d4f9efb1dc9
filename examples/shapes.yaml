# A small XNet2d that learns the images of the shapes example on a CPU. See examples/train.rs.

dataset:
  image_size: [64, 64]
  in_channels: 3
  num_classes: 1

model:
  stem_channels: 8
  encoder_channels: [8, 16, 24]
  encoder_depths: [1, 1, 1]
  decoder_channels: [16, 8]
  ssm_d_state: 4

optimizer:
  name: adamw
  lr: 1.0e-2
