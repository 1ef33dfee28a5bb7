"""A small Llama generates text, token by token."""

import clock
import torch
from transformers import LlamaConfig, LlamaForCausalLM

config = LlamaConfig(hidden_size=256, intermediate_size=704, num_hidden_layers=4, num_attention_heads=4)
model = LlamaForCausalLM(config).eval()
torch.set_num_threads(1)


def timed(tokens, scores):
    clock.tick()
    return scores


for _ in range(12):
    prompt = torch.randint(32_000, (4, 16))
    model.generate(prompt, max_new_tokens=48, min_new_tokens=48, do_sample=False, logits_processor=[timed])
