"""Fine-tune DistilBERT, with no profiling code: docs/guide.md records it with `kprof run`."""

import argparse

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased"
REVIEWS = {"A warm, funny film that earns its ending.": 1, "Two hours that I will not get back.": 0}

parser = argparse.ArgumentParser()
parser.add_argument("--padding", default="max_length", choices=["max_length", "longest"])
parser.add_argument("--fused", action="store_true", help="use the fused AdamW")
options = parser.parse_args()

tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForSequenceClassification.from_pretrained(NAME)
optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-5, fused=options.fused)
for _ in range(6):
    batch = tokenizer(list(REVIEWS) * 2, padding=options.padding, max_length=128, truncation=True, return_tensors="pt")
    model(**batch, labels=torch.tensor(list(REVIEWS.values()) * 2)).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
