"""Fine-tune OpenAI's ViT-B/32 on the handwritten digits that scikit-learn ships.

The images are from the UCI set "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak. Arguments are passed to the trainer.
"""

import sys
from pathlib import Path

import numpy as np
import yaml
from PIL import Image
from sklearn.datasets import load_digits

from clipld.cli.main import run_command

DATA_DIRECTORY, CONFIG_FILE = Path("logs/digits-data"), Path("logs/digits.yaml")
CONFIG = {
    "model": "ViT-B-32",
    "pretrained": "openai",
    "train_data": str(DATA_DIRECTORY),
    "prompt": 'a photo of the number "{}".',
    "max_steps": 30,
    "batch_size": 20,
}


def write_class_directories() -> None:
    digits = load_digits()
    for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        (DATA_DIRECTORY / str(label)).mkdir(parents=True, exist_ok=True)
        inverted = (255 - pixels * 255 / 16).astype(np.uint8)  # intensities range from 0 to 16
        Image.fromarray(inverted).save(DATA_DIRECTORY / str(label) / f"{index}.png")


if __name__ == "__main__":
    write_class_directories()
    CONFIG_FILE.write_text(yaml.safe_dump(CONFIG), encoding="utf-8")  # arguments override it
    sys.exit(run_command("train", ["--config", str(CONFIG_FILE), *sys.argv[1:]]))
