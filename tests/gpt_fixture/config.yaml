# Two blocks, and a length that ends inside a tile on each device.
model:
  name: gpt
  width: 24
  heads: 3
  length: 150
  depth: 2
optimizer:
  name: adamw
  lr: 0.003
  eps: 1.0e-6
  weight_decay: 0.1
