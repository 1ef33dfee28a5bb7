"""Transformers' Trainer on a small GPT-2, with eager attention and an optimizer that is not fused."""

import clock
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class Clock(TrainerCallback):
    def on_step_end(self, *_, **__):
        clock.tick()


config = GPT2Config(n_layer=2, n_embd=128, n_head=4, attn_pdrop=0, vocab_size=2000, attn_implementation="eager")
model = GPT2LMHeadModel(config)
data = [{"input_ids": row, "labels": row} for row in torch.randint(2000, (160, 768))]
arguments = TrainingArguments(
    "trainer_output",
    per_device_train_batch_size=2,
    num_train_epochs=1,
    optim="adamw_torch",
    save_steps=10_000,
    report_to="none",
)
Trainer(model, arguments, train_dataset=data, callbacks=[Clock()]).train()
