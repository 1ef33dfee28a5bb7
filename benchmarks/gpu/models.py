"""Real architectures with random weights. Each is a model, and a function that gives its loss on a batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn

Model = tuple[nn.Module, Callable[[], torch.Tensor]]


def _tokens(model: Any, batch: int, length: int) -> Model:
    tokens = torch.randint(1000, (batch, length), device="cuda")
    return model, lambda: model(input_ids=tokens, labels=tokens).loss


def bert(batch: int = 32, length: int = 512, layers: int = 2, attention: str = "sdpa") -> Model:
    config = transformers.BertConfig(num_hidden_layers=layers, attn_implementation=attention)
    model = transformers.BertForSequenceClassification(config)
    tokens = torch.randint(1000, (batch, length), device="cuda")
    labels = tokens[:, 0] % 2
    return model, lambda: model(input_ids=tokens, labels=labels).loss


def gpt2(batch: int = 8, length: int = 1024, words: int = 50304, layers: int = 2, attention: str = "sdpa") -> Model:
    config = transformers.GPT2Config(n_layer=layers, vocab_size=words, attn_implementation=attention, use_cache=False)
    return _tokens(transformers.GPT2LMHeadModel(config), batch, length)


def llama(batch: int = 4, length: int = 2048, width: int = 2048, attention: str = "sdpa") -> Model:
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_attention_heads=width // 128,
        num_hidden_layers=2,
        vocab_size=8192,
        attn_implementation=attention,
        use_cache=False,
    )
    with torch.device("cuda"):
        return _tokens(transformers.LlamaForCausalLM(config), batch, length)


def vit(batch: int = 64, size: int = 384, attention: str = "sdpa") -> Model:
    config = transformers.ViTConfig(num_hidden_layers=2, image_size=size, attn_implementation=attention)
    model = transformers.ViTForImageClassification(config)
    images, labels = torch.randn(batch, 3, size, size, device="cuda"), torch.randint(2, (batch,), device="cuda")
    return model, lambda: model(pixel_values=images, labels=labels).loss


def resnet(batch: int = 256, layout: torch.memory_format = torch.channels_last) -> Model:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(depths=[1, 1, 1, 1]))
    images = torch.randn(batch, 3, 224, 224, device="cuda").to(memory_format=layout)
    labels = torch.randint(2, (batch,), device="cuda")
    return model.to(memory_format=layout), lambda: model(pixel_values=images, labels=labels).loss


def perceptron(batch: int, width: int, layers: int, dtype: torch.dtype = torch.float32) -> Model:
    model = nn.Sequential(*(one for _ in range(layers) for one in (nn.Linear(width, width), nn.GELU()))).to(dtype)
    x = torch.randn(batch, width, device="cuda", dtype=dtype)
    return model, lambda: model(x).square().mean()
