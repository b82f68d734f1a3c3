"""transformers' Trainer, with evaluations and checkpoints. The argument is the back end."""

import os
import sys

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

dist.init_process_group(sys.argv[1])
torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=99, n_positions=16, n_embd=32, n_layer=2, n_head=2))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(99, (50, 16))]
arguments = TrainingArguments(
    f"{os.environ['SHARED_FOLDER']}/run",
    use_cpu=True,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    max_steps=4,
    optim="sgd",
    learning_rate=0.5,
    eval_strategy="steps",
    eval_steps=2,
    save_steps=2,
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:11])
trainer.train()
assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
assert dist.get_backend() == sys.argv[1]
weights = {"plain": model.state_dict() | {"loss": torch.tensor(trainer.evaluate()["eval_loss"])}}
dist.destroy_process_group()
