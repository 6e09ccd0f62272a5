"""The demo's model."""

from torch import Tensor, nn


class Network(nn.Module):
    """For 8 × 8 images of digits."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.relu1 = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()
        self.conv2, self.relu2 = nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()
        self.pool = nn.MaxPool2d(2)
        self.conv3, self.relu3 = nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()
        self.hidden, self.tanh = nn.Linear(32 * 4 * 4, 64), nn.Tanh()
        self.head = nn.Linear(64, 10)

    def forward(self, images: Tensor) -> Tensor:
        features = self.relu1(self.conv1(images))
        features = self.pool(self.relu2(self.conv2(features)))
        features = self.relu3(self.conv3(features))
        logits: Tensor = self.head(self.tanh(self.hidden(features.flatten(1))))
        return logits
