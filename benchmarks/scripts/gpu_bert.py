"""BERT as people first write it for a GPU: float32, eager attention, and a loader with no workers."""

import time

import clock
import torch
from torch.utils.data import DataLoader, Dataset
from transformers import BertConfig, BertForSequenceClassification


class Sentences(Dataset):
    def __len__(self):
        return 32 * 100

    def __getitem__(self, index):
        time.sleep(0.001)
        return torch.arange(512) * (index % 50 + 1), index % 2


model = BertForSequenceClassification(BertConfig(num_hidden_layers=4, attn_implementation="eager")).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
for tokens, labels in DataLoader(Sentences(), batch_size=32):
    loss = model(tokens.cuda(), labels=labels.cuda()).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    clock.tick()
