from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

MEAN = np.array([0.485, 0.456, 0.406], dtype=np.float32)
STD = np.array([0.229, 0.224, 0.225], dtype=np.float32)


class FolderDataset(Dataset):
    def __init__(self, root, size, train):
        self.classes = sorted(path.name for path in Path(root).iterdir() if path.is_dir())
        self.samples = [
            (file, index)
            for index, name in enumerate(self.classes)
            for file in sorted((Path(root) / name).glob("*.png"))
        ]
        self.size = size
        self.train = train

    def __len__(self):
        return len(self.samples)

    def augment(self, image):
        top, left, flip = torch.randint(0, 5, (3,)).tolist()
        padded = np.pad(image, ((2, 2), (2, 2), (0, 0)), mode="reflect")
        image = padded[top : top + self.size, left : left + self.size]
        return image[:, ::-1] if flip % 2 else image

    def __getitem__(self, index):
        file, label = self.samples[index]
        image = Image.open(file).convert("RGB").resize((self.size, self.size))
        image = np.asarray(image, dtype=np.float32) / 255
        if self.train:
            image = self.augment(image)
        image = (image - MEAN) / STD
        return torch.from_numpy(image.transpose(2, 0, 1).copy()), label


def build_loaders(cfg):
    train_set = FolderDataset(Path(cfg.root) / "train", cfg.image_size, train=True)
    val_set = FolderDataset(Path(cfg.root) / "val", cfg.image_size, train=False)
    common = {"batch_size": cfg.batch_size, "num_workers": cfg.workers, "pin_memory": torch.cuda.is_available()}
    train_loader = DataLoader(train_set, shuffle=True, drop_last=True, **common)
    val_loader = DataLoader(val_set, shuffle=False, **common)
    return train_loader, val_loader
