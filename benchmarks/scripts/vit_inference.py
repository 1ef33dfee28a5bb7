"""A small vision Transformer classifies images, with eager attention and one thread."""

import clock
import torch
from transformers import ViTConfig, ViTForImageClassification

torch.set_num_threads(1)
sizes = {"hidden_size": 192, "intermediate_size": 768, "num_attention_heads": 3, "num_hidden_layers": 4}
model = ViTForImageClassification(ViTConfig(**sizes, patch_size=8, attn_implementation="eager")).eval()
with torch.no_grad():
    for _ in range(80):
        label = model(torch.rand(2, 3, 224, 224)).logits.argmax(-1)
        clock.tick()
