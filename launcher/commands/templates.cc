#include "launcher/commands/templates.h"

#include <array>

namespace lockstep {
namespace {

constexpr const char* kTable = R"(# Predicts one column of a table from the others.
# For your own table, change the lines marked EDIT; `lockstep check` shows how it was read.
seed: 1
data:
  train:
    format: csv
    path: sample-data/fruit.csv  # EDIT. Paths start at the current directory.
    target: kind                 # EDIT: the column to predict.
    id: id                       # EDIT or remove: names the rows, and is no feature.
    # features: [weight, length] # By default all other columns. Text becomes categories.
    # missing: mean              # Fills in missing numbers, which are otherwise refused.
  eval: {split: 0.2}             # Held out, to measure on. Or {path: test.csv}.
  normalize: auto                # Each column gets mean 0 and deviation 1.
model:
  layers:                        # As in torch.nn, with input sizes inferred.
    - {type: linear, name: hidden, out_features: 32}
    - {type: relu}
    - {type: linear, name: head, out_features: 3}  # EDIT: one for each class.
# To predict a number: out_features 1, type mse, and `normalize_targets: auto` under data.
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 0.01}
schedule: {type: cosine}         # The rate falls to 0 by the end.
train:
  batch_size: 32                 # For all ranks together, however many there are.
  epochs: 10
)";

constexpr const char* kImages = R"(# Tells images apart with a small convolutional network.
# For your own images, change the lines marked EDIT; `lockstep check` shows how they were read.
seed: 1
data:
  train:
    format: image_folder
    path: sample-data/shapes     # EDIT: holds a folder of images for each class.
    size: 32                     # Images are scaled and cropped to this. Photos want 128 or more.
  eval: {split: 0.2}             # Held out, to measure on. Or {path: test-images}.
  normalize: auto                # Each channel gets mean 0 and deviation 1.
  augment: {flip: true, crop_padding: 2}  # Random mirroring and shifts, in training only.
model:
  # With few photos, fine-tune a ResNet: replace `layers` with
  #   pretrained: timm/resnet18.a1_in1k
  layers:                        # As in torch.nn, with input sizes inferred.
    - {type: conv2d, name: conv1, out_channels: 16, kernel_size: 3, padding: 1}
    - {type: relu}
    - {type: max_pool2d, kernel_size: 2}
    - {type: conv2d, name: conv2, out_channels: 32, kernel_size: 3, padding: 1}
    - {type: relu}
    - {type: max_pool2d, kernel_size: 2}
    - {type: conv2d, name: conv3, out_channels: 32, kernel_size: 3, padding: 1}
    - {type: relu}
    - {type: global_avg_pool2d}
    - {type: linear, name: head, out_features: 3}  # EDIT: one for each class.
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 0.01}
schedule: {type: cosine, warmup_steps: 10}  # The rate rises, then falls to 0 by the end.
train:
  batch_size: 16                 # For all ranks together, however many there are.
  epochs: 12
checkpoint:
  best: {metric: accuracy}       # Also keeps the best epoch's weights, as best.safetensors.
)";

constexpr const char* kText = R"(# Learns to continue a text, byte by byte, with a tiny Llama.
# For your own text, change the lines marked EDIT; `lockstep check` shows the model's size.
seed: 1
data:
  train:
    format: text
    path: sample-data/sentences.txt  # EDIT: a file, or a pattern such as "books/*.txt".
    sequence_length: 64          # Bytes in a sample, and so the most that the model sees.
  eval: {split: 0.05}            # Held out, to measure on.
model:
  type: llama                    # Or gpt2, with that family's config.
  config:                        # As in Hugging Face's config.json.
    vocab_size: 256              # One token for each byte.
    hidden_size: 64              # EDIT: real text wants these three some four times as large.
    intermediate_size: 128
    num_hidden_layers: 2
    num_attention_heads: 4
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 0.005}  # Lower it for a larger model.
schedule: {type: cosine, warmup_steps: 20}  # The rate rises, then falls to 0 by the end.
train:
  batch_size: 8                  # For all ranks together, however many there are.
  steps: 300                     # EDIT: real text wants thousands.
  clip_grad_norm: 1.0
)";

constexpr const char* kChat =
    R"(# Teaches a published language model the answers in a file of chats, with LoRA.
# For your own chats, change the lines marked EDIT; `lockstep check` shows what is trained on.
seed: 1
data:
  train:
    format: chat
    path: chats.jsonl            # EDIT: one conversation a line. Only the answers are learned.
    sequence_length: 256         # EDIT: tokens in a row. A longer conversation is cut.
    pack: true                   # Puts several conversations in a row, each kept to itself.
  # eval: {split: 0.05}          # With more chats, hold some out to measure on.
model:
  # EDIT: a name on the Hugging Face Hub, or a folder. This one is a download of 270 MB.
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 16, lora_alpha: 32, target_modules: all-linear}  # Without it, all weights are trained.
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 0.001}  # EDIT: thousands of chats want about 0.0002.
schedule: {type: cosine, warmup_steps: 4}  # The rate rises, then falls to 0 by the end.
train:
  precision: bf16
  batch_size: 4                  # Rows, for all ranks together, however many there are.
  epochs: 20                     # EDIT: thousands of chats want 1 to 3.
  clip_grad_norm: 1.0
)";

constexpr std::array<JobTemplate, 4> kTemplates = {
    {{"table", "classifies the rows of a CSV file", kTable, "sample-data/fruit.csv", MakeFruitTable,
      "predict RUN_DIR --inputs sample-data/fruit.csv --output predictions.csv"},
     {"images", "classifies a folder of images", kImages, "sample-data/shapes", MakeShapeImages,
      "predict RUN_DIR --inputs sample-data/shapes --output predictions.csv"},
     {"text", "continues a text", kText, "sample-data/sentences.txt", MakeSentences,
      R"(generate RUN_DIR --prompt "The " --max-new-tokens 60 --top-k 3)"},
     {"chat", "fine-tunes a published model on chats", kChat, "chats.jsonl", MakeFerryChats,
      "chat RUN_DIR"}}};

}  // namespace

std::span<const JobTemplate> JobTemplates() { return kTemplates; }

Strings JobTemplateNames() {
  Strings names;
  for (const JobTemplate& one : kTemplates) names.emplace_back(one.name);
  return names;
}

}  // namespace lockstep
