import shutil

import pytest
import tiny

from clipld.config.schema import SourceConfig
from clipld.data.inspection import compute_fingerprint
from clipld.data.skipped import SkipLog
from clipld.data.sources import read_dataset

IMAGES = ["blue/0.png", "blue/0.png", "blue/1.png", "green/0.png", "red/0.png", "red/1.png"]
ROWS = [(image, f"café, tile {index}") for index, image in enumerate(IMAGES)]


@pytest.fixture
def root(tmp_path):
    return tiny.write_class_directories(tmp_path / "my data [1]", images_per_class=2)


def read_index(source):
    return read_dataset(str(source), "--train-data", SourceConfig(), SkipLog(0.05))


def test_fingerprint_depends_on_content_but_not_location(root, tmp_path):
    def get_fingerprint(directory, rows=ROWS, **dialect):
        table = tiny.write_table(directory / "t.csv", rows, **dialect)
        return compute_fingerprint(read_index(table))

    original, copy = get_fingerprint(root), shutil.copytree(root, tmp_path / "copy")
    assert get_fingerprint(copy, delimiter="\t") == original
    assert get_fingerprint(root, ROWS[::-1]) != original
    assert get_fingerprint(root, [*ROWS[:-1], (IMAGES[-1], "café, tile 9")]) != original
    (copy / "red/0.png").write_bytes(b"another image")
    assert get_fingerprint(copy) != original


def test_data_summary_counts_truncated_captions(train_model, root, capsys):
    rows = [*ROWS, ("grey/0.png", "dog " * 14), ("grey/1.png", "cat " * 15)]  # context length: 16
    train_model(train_data=tiny.write_table(root / "t.csv", rows), dry_run=True, val_fraction=0)
    assert "; 1 caption truncated to 16 tokens" in capsys.readouterr().out
