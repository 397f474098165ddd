"""Train on uint8 batches, with the normaliser as the model's first layer.

The batches stay bytes until they are on the device, and the checkpoint carries the statistics.
"""

import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from imgnorm import JitterNormalizer, ZNormalizer
from imgnorm.nn import Normalize

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_loaders() -> tuple[DataLoader, DataLoader]:
    digits = load_digits()
    images = torch.tensor(digits.images * 255 / 16).round().to(torch.uint8)[:, None]
    train, test = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2])
    return DataLoader(train, batch_size=64, shuffle=True), DataLoader(test, batch_size=256)


def make_model(normalize: Normalize) -> nn.Module:
    layers = [nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 6 * 6, 10)]
    return nn.Sequential(normalize, *layers).to(DEVICE)


def train_one_epoch(
    model: nn.Module, loader: DataLoader, optimizer: torch.optim.Optimizer
) -> float:
    model.train()
    losses = []
    for images, labels in loader:
        loss = nn.functional.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).mean().item()


@torch.no_grad()
def accuracy(model: nn.Module, loader: DataLoader) -> float:
    model.eval()  # which also turns the jitter off
    hits = [model(images.to(DEVICE)).argmax(1).cpu() == labels for images, labels in loader]
    return torch.cat(hits).float().mean().item()


def main() -> None:
    torch.manual_seed(0)
    train_loader, test_loader = make_loaders()

    norm = ZNormalizer(max_value="auto").fit(train_loader)
    print(f"Fitted {norm.n_samples_seen_} images: mean {norm.mean_[0]:.3f}, std {norm.std_[0]:.3f}")

    model = make_model(JitterNormalizer(norm, max_contrast=0.2, max_illumination=0.1).to_torch())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(1, 5):
        print(f"Epoch {epoch}: loss {train_one_epoch(model, train_loader, optimizer):.3f}")
    print(f"Test accuracy: {accuracy(model, test_loader):.1%}")

    restored = make_model(Normalize())  # a blank becomes whichever normaliser it loads
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pt")
        torch.save(model.state_dict(), path)
        restored.load_state_dict(torch.load(path, weights_only=True))
    print(f"From the checkpoint: {accuracy(restored, test_loader):.1%}")


if __name__ == "__main__":
    main()
