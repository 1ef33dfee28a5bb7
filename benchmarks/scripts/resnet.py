"""A small ResNet, with random crops of images that are slow to fetch."""

import time

import clock
import torch
from torch.utils.data import DataLoader, Dataset
from transformers import ResNetConfig, ResNetForImageClassification


class Images(Dataset):
    def __init__(self):
        self.images = torch.rand(64, 3, 80, 80)

    def __len__(self):
        return 16 * 80

    def __getitem__(self, index):
        time.sleep(0.004)
        top, left = torch.randint(16, (2,)).tolist()
        return self.images[index % 64, :, top : top + 64, left : left + 64], index % 2


def train(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    for images, labels in loader:
        model(images, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        clock.tick()
    torch.save(model.state_dict(), "resnet.pt")


if __name__ == "__main__":
    net = ResNetForImageClassification(ResNetConfig(depths=[1, 1, 1, 1], hidden_sizes=[64, 128, 256, 512]))
    train(net, DataLoader(Images(), 16, shuffle=True))
