import json
import shutil

import open_clip
import pytest
import tiny
import torch
from open_clip.transformer import QuickGELU

from clipld import InputError, TrainingError
from clipld.model.saving import save_model
from clipld.runtime.distributed import Ranks

PREPROCESS = {"mean": [0.1, 0.2, 0.3], "std": [0.5, 0.5, 0.5], "resize_mode": "squash"}


@pytest.fixture
def registered_name(tmp_path):
    """Register an architecture that, like ViT-B-32, does not specify QuickGELU."""
    (tmp_path / "Tiny-Named.json").write_text(json.dumps(tiny.make_architecture()))
    open_clip.add_model_config(tmp_path / "Tiny-Named.json")
    tiny.write_model(tmp_path / "weights", quick_gelu=True, preprocess=PREPROCESS)
    return "Tiny-Named"


def assert_matches_checkpoint(model, tmp_path):
    save_model(model, tmp_path / "saved", None, Ranks())
    reloaded = open_clip.create_model(f"local-dir:{tmp_path / 'saved'}")
    expected = torch.load(tmp_path / "weights/open_clip_pytorch_model.bin")
    for clip in (model.clip, reloaded):
        assert isinstance(clip.visual.transformer.resblocks[0].mlp.gelu, QuickGELU)
        assert {key: clip.visual.preprocess_cfg[key] for key in PREPROCESS} == PREPROCESS
        assert tiny.are_weights_equal(clip.state_dict(), expected)


def test_pretrained_tag_sets_activation_and_preprocessing(registered_name, tmp_path, monkeypatch):
    file = str(tmp_path / "weights/open_clip_pytorch_model.bin")
    tags = {"first": {"file": file, "quick_gelu": True, **PREPROCESS}}
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, registered_name, tags)
    assert_matches_checkpoint(tiny.load_model(registered_name, pretrained="first"), tmp_path)


def test_checkpoint_file_uses_adjacent_config(registered_name, tmp_path):
    file = str(tmp_path / "weights/open_clip_pytorch_model.bin")
    assert_matches_checkpoint(tiny.load_model(registered_name, pretrained=file), tmp_path)


def test_hub_model_uses_its_config(registered_name, tmp_path):
    repository = tmp_path / "cache/models--someone--tiny"
    shutil.copytree(tmp_path / "weights", repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    model = tiny.load_model("hf-hub:someone/tiny", cache_dir=tmp_path / "cache")
    assert_matches_checkpoint(model, tmp_path)


def test_directory_loads_without_local_dir_prefix(registered_name, tmp_path):
    assert_matches_checkpoint(tiny.load_model(str(tmp_path / "weights")), tmp_path)


def test_random_weights_require_from_scratch(registered_name, tmp_path):
    (tmp_path / "weights/open_clip_pytorch_model.bin").unlink()
    for name in (registered_name, f"local-dir:{tmp_path / 'weights'}"):
        with pytest.raises(InputError, match="weights"):
            tiny.load_model(name)
        assert tiny.load_model(name, from_scratch=True).clip.logit_scale.isfinite()


def test_corrupt_weights_are_rejected(registered_name, tmp_path):
    file = tmp_path / "weights/open_clip_pytorch_model.bin"
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(InputError, match="could not be loaded"):
        tiny.load_model(str(file.parent))


def test_caption_decoder_is_rejected():
    with pytest.raises(InputError, match="caption decoder"):
        tiny.load_model("coca_ViT-B-32", from_scratch=True)


def test_failed_save_preserves_previous_model(model_name, tmp_path, monkeypatch):
    model = tiny.load_model(model_name)
    save_model(model, tmp_path / "model", None, Ranks())

    def raise_disk_full(tensors, file, metadata):
        file.write_bytes(b"partial")
        raise OSError("No space left on device")

    monkeypatch.setattr("clipld.runtime.serialization.save_file", raise_disk_full)
    with pytest.raises(TrainingError, match="No space"):
        save_model(model, tmp_path / "model", None, Ranks())
    assert tiny.are_weights_equal(tiny.read_weights(tmp_path / "model"), model.clip.state_dict())
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
