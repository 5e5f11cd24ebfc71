from hypothesis import given, settings
from hypothesis import strategies as st

from sim.pod.tokenizer import block_hashes, tokenize

ENGLISH = "The router sends each request to the server that already holds its prompt, and saves the prefill."
CODE = "def add(self, x: int) -> None:\n    self.items[x % 16] += max(x, 0)\n    return self._total\n"
CHINESE = "路由器把每个请求发送到已经缓存了提示词的服务器"


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.text("ab Z9.\n路é", max_size=60) | st.text(), st.text())
def test_more_text_changes_at_most_the_last_token(start, rest):
    tokens = tokenize(start).tolist()[:-1]
    assert tokenize(start + rest).tolist()[: len(tokens)] == tokens


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.text("abcxyz", min_size=1, max_size=7)))
def test_a_short_word_is_one_token_wherever_it_stands(words):
    alone = [tokenize(f" {word}").item() for word in words]
    assert tokenize("".join(f" {word}" for word in words)).tolist() == alone


def test_long_runs_are_cut_every_eight_bytes():
    pieces = ["abcdefgh", "ijklmnop", "q", " abcdefg", "hij"]
    assert tokenize("".join(pieces)).tolist() == [tokenize(piece).item() for piece in pieces]


def test_bytes_per_token_depend_on_the_text():
    english, code, chinese = (len(text.encode()) / len(tokenize(text)) for text in (ENGLISH, CODE, CHINESE))
    assert 4 < english < 5.5
    assert 2 < code < 4
    assert chinese == 3


def test_a_hash_covers_its_block_those_before_it_and_the_salt():
    hashes = block_hashes(tokenize(" a b c d e f g"), 2, "")
    assert len(hashes) == 3
    for text, salt, shared in [(" a b d c e f", "", 1), (" c d a b e f", "", 0), (" a b c d e f", "s", 0)]:
        assert set(block_hashes(tokenize(text), 2, salt)) & set(hashes) == set(hashes[:shared])
