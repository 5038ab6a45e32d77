import pytest

from clipld import InputError
from clipld.cli.parser import parse_arguments
from clipld.config.parsing import build_config, to_yaml
from clipld.config.schema import TrainConfig


def parse_train_flags(*argv):
    return parse_arguments("train", [str(arg) for arg in argv])


def test_flags_keywords_and_yaml_give_equal_configs(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "visual-ld: .5\ntext_lr: 1e-5\nno-augment: true\nfast_path: false\noutput-dir: out\n"
        "name: 010\nprompt: ['a {}', 'the {}']\nwarmup:\n",
        encoding="utf-8-sig",
    )
    from_flags = parse_train_flags(
        *["--image-layer-decay", "0.5", "--text-lr=1e-5", "--no-augment", "--no-fast-path"],
        *["--logs", "out", "--name", "010", "--prompt", "a {}", "--prompt", "the {}"],
    )
    keywords = {"visual_ld": 0.5, "text_lr": 1e-5, "augment": False, "no_fast_path": True}
    keywords |= {"logs": "out", "name": "010", "prompt": ["a {}", "the {}"]}
    assert (
        from_flags
        == build_config(TrainConfig, keywords)
        == parse_train_flags("--config", tmp_path / "run.yaml")
    )
    assert (from_flags.rates.text_lr, from_flags.data.augment) == (1e-5, False)


def test_command_line_overrides_config_file(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "lr: 1\nwd: 2\nmax_steps: 9\nprompt: a {}\naugment: no\nstrict: yes"
    )
    assert not parse_train_flags("--config", tmp_path / "run.yaml", "--no-strict").rates.strict
    config = parse_train_flags(
        "--lr", 3, "--config", tmp_path / "run.yaml", "--epochs", 2, "--prompt", "b {}", "--augment"
    )
    assert (config.rates.lr, config.rates.wd, config.source.prompt) == (3, 2, ("b {}",))
    assert (config.schedule.epochs, config.schedule.max_steps, config.data.augment) == (
        2,
        None,
        True,
    )


@pytest.mark.parametrize("text", ["null", "no", "1e3", "é: #x", "~"])
def test_config_round_trips_through_yaml(tmp_path, text):
    config = parse_train_flags(
        "--name", text, "--csv-separator", r"\t", "--eps", "1e-8", "--logs", tmp_path
    )
    (tmp_path / "config.yaml").write_text(to_yaml(config), encoding="utf-8")
    assert parse_train_flags("--config", tmp_path / "config.yaml") == config


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("visual_rl: 1", "--visual-rl is not a flag. Did you mean --visual-l"),
        ("lr: [1, 2]", "--lr takes one value"),
        ("- lr", "flag: value"),
        ("lr: 'open", "cannot be read"),
        ("lr: !!python/name:os.system", "cannot be read"),
    ],
)
def test_invalid_config_file_error_names_file(tmp_path, content, message):
    (tmp_path / "run.yaml").write_text(content)
    with pytest.raises(InputError, match=f"(?s)run.yaml.*{message}"):
        parse_train_flags("--config", tmp_path / "run.yaml")
