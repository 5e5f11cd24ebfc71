import pytest

from scorer.errors import UserError
from sim.engine import Profile, load_profile


def test_the_32b_preset_prefills_at_the_published_rate():
    profile = load_profile("32b-2xh100")
    assert 8192 / (profile.step_seconds + profile.prefill_seconds(0, 8192)) == pytest.approx(
        15_928, rel=0.005
    )


def test_a_file_sets_some_numbers_and_keeps_the_rest(tmp_path):
    path = tmp_path / "gpu.json"
    path.write_text('{\r\n"cache_tokens": "1000",\r\n\r\n"step_seconds": 0.02}', encoding="utf-8-sig")
    assert load_profile(str(path)) == Profile(cache_tokens=1000, step_seconds=0.02)


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"cache": 1}', "unknown field `cache`"), ('{"step_seconds": 0}', "step_seconds"), ("{", "truncated")],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, text, cause):
    (tmp_path / "gpu.json").write_text(text)
    with pytest.raises(UserError, match=f"gpu.json: .*{cause}"):
        load_profile(str(tmp_path / "gpu.json"))


def test_an_unknown_name_lists_the_presets():
    with pytest.raises(UserError, match="8b-h100, 32b-2xh100"):
        load_profile("tpu")
