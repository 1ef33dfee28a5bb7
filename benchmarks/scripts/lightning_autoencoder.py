"""Lightning, with anomaly detection left on and an optimizer that is not fused."""

import clock
import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Dropout(0.1), nn.Linear(1024, 64))
        self.decoder = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 784))

    def training_step(self, batch):
        clock.tick()
        loss = nn.functional.mse_loss(self.decoder(self.encoder(batch)), batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


model = Autoencoder()
trainer = lightning.Trainer(max_epochs=1, enable_progress_bar=False, detect_anomaly=True)
trainer.fit(model, DataLoader(torch.rand(16_000, 784), batch_size=32, shuffle=True))
