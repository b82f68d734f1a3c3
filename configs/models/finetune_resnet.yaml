# Fine-tunes a ResNet-18 on your images, which lie in one folder for each class under data/images.
# The number of classes comes from those folders, and the pixels' statistics from the model.
seed: 1
data:
  train: {format: image_folder, path: data/images}
  eval: {split: 0.2}
  augment: {flip: true}
model:
  type: resnet
  pretrained: timm/resnet18.a1_in1k
  config: {depth: 18}
  freeze: ["conv1.*", "bn1.*", "layer1.*", "layer2.*"]
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 1e-3}
schedule: {type: cosine}
train: {batch_size: 32, epochs: 3}
checkpoint: {best: {metric: accuracy}}
