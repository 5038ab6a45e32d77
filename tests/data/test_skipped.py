import pytest

from clipld import InputError
from clipld.data.skipped import BadSample, SkipLog


def test_resumed_log_counts_sample_once_despite_different_reason():
    skips, reported = SkipLog(0.05), []
    skips.record_failures([BadSample("a", "new reason"), BadSample("b", "no image")], 2, 100, 100)
    skips.load_state_dict({"seen": [["a", "old reason"], ["c", "old reason"]]})
    skips.set_listener(reported.append)
    skips.record_failures([BadSample("c", "new reason"), BadSample("d", "no image")], 2, 100, 100)
    assert [sample.name for sample in reported] == ["b", "d"]
    assert [name for name, _ in skips.state_dict()["seen"]] == ["a", "b", "c", "d"]


def test_log_raises_above_max_fraction_and_limits_warnings(caplog):
    skips, bad_samples = SkipLog(0.05), [BadSample(str(n), "no image") for n in range(11)]
    skips.record_failures(bad_samples[:10], 10, 100, 100)
    with pytest.raises(InputError, match=r"11 of 100 .* --max-skipped-fraction from 0\.05"):
        skips.record_failures(bad_samples[10:], 11, 100, 100)
    assert len(caplog.records) == 10
