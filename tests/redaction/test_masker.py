"""Secret detection by name, value and position."""

import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsm_tooluse._redaction import DEFAULT_MASKER, Masker
from fsm_tooluse._serialization.snapshot import take_snapshot


@pytest.mark.parametrize(
    "name",
    ["max_tokens", "maxTokens", "tokens", "page_token", "key", "idempotency_key", "author", "keys"],
)
def test_non_secret_names_are_not_masked(name):
    assert not DEFAULT_MASKER.is_secret_name(name)


@pytest.mark.parametrize(
    "text",
    [
        "write to ann@example.com",
        "https://example.com/a@b?max_tokens=5&page_token=abc",
        "a bearer instrument.",
        "key: value",
        "ssh://git@example.com/repo",
    ],
)
def test_ordinary_text_is_unchanged(text):
    assert DEFAULT_MASKER.mask_text(text) == text


@given(st.text(min_size=6).filter(lambda value: "*" not in value), st.text(), st.text())
def test_known_value_is_masked_in_any_text(value, before, after):
    assert value not in Masker(credentials=[value]).mask_text(before + value + after)


@pytest.mark.integration
@pytest.mark.parametrize(
    "fragment",
    [
        "token",
        "token=",
        "a",
        "://",
        "\\",
        'token="',
        "Bearer ",
        "a- ",
        "</<a ",
        "://a@",
        "</<a><![CDATA[",
        "-----BEGIN ",
        "eyJ",
        "a_key=",
        '--a",""',
    ],
)
def test_masking_pathological_text_is_not_quadratic(fragment):
    assert DEFAULT_MASKER.mask_unparsed_text("key " + fragment * 200_000)


class UnfilteredMasker(Masker):
    """Disables the prefilter."""

    def may_contain_secret(self, text):
        return True


WORDS = "api Key pass PASSWORD 1 db secret String token page x auth bearer pwd sig app id pin é min"
SEPARATORS = [
    "_",
    "-",
    " ",
    ".",
    "=",
    ": ",
    '"',
    "\n",
    "\x01",
    "?",
    "&",
    "://",
    "@",
    "</",
    "<",
    ">",
]
SHAPES = [
    "Bearer a1b2c3d4e5",
    "4000056655665556",
    "4000 0566 5566 5556",
    "078-05-1120",
    "GB82WEST12345698765432",
    "a1b2c3d4e5f6g7h8",
    "sk_test_" + "a1b2c3d4e5",
    "/v3/",
    "%3D",
    "4711",
]
fragments = st.lists(st.sampled_from([*WORDS.split(), *SEPARATORS, *SHAPES]), max_size=7)
texts = fragments.map("".join)


@pytest.mark.integration
@settings(max_examples=max(settings().max_examples, 1500))
@given(name=texts, text=texts, shape=st.integers(0, 3), declared=st.sampled_from([[], ["pin id"]]))
def test_prefilter_has_no_false_negatives(name, text, shape, declared):
    value = [{name: text}, [[name, text]], {"name": name, "value": text}, f"{name}={text}x"][shape]
    assert (
        take_snapshot(value, Masker(declared)).value
        == take_snapshot(value, UnfilteredMasker(declared)).value
    )


@given(st.lists(st.sampled_from([*WORDS.split(), *SEPARATORS, *SHAPES, "\ud800", ","])))
def test_stage_prefilters_have_no_false_negatives(parts):
    text = "token=a " + "".join(parts)
    masker = Masker(["pin id"])
    masked = masker.mask_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fsm_tooluse._redaction.masker.may_assign_secret", lambda *_: True)
        patch.setattr("fsm_tooluse._redaction.masker._POSITIONAL_PREFILTER", "")
        patch.setattr("fsm_tooluse._redaction.secret_shapes.may_have_shape", lambda _: True)
        assert masked == masker.mask_text(text)


@pytest.mark.parametrize("offset", range(1005, 1030, 3))
def test_assignment_is_masked_at_any_offset(offset):
    prefix = ", ".rjust(offset, ".")
    text = f"{prefix}'db_password' :\n 'a,b', end"
    assert DEFAULT_MASKER.mask_text(text) == f"{prefix}'db_password' :\n '***', end"


def test_lone_surrogate_does_not_defeat_prefilter():
    assert DEFAULT_MASKER.mask_text("https://a:b\ud800@host") == "https://***@host"
    assert DEFAULT_MASKER.mask_text("\ud800 token=abc") == "\ud800 token=***"


@pytest.mark.parametrize("name", ["next_page_token", "nextPageToken", "NextToken", "sync_token"])
def test_pagination_token_does_not_trigger_prefilter(name):
    assert not DEFAULT_MASKER.may_contain_secret(f'{{"{name}":"abc"}}')


@pytest.mark.parametrize(
    "name", ["token", "admin_token", "webpage_token", "page_token_", "next_access_token", "éToken"]
)
def test_name_resembling_pagination_token_is_masked(name):
    assert take_snapshot({name: "abc"}, DEFAULT_MASKER).value == {name: "***"}


LARGE_MASKER = Masker(log_secrets=[f"password-{number:05}" for number in range(100)])


@given(
    values=st.lists(st.text("ab/é", min_size=4, max_size=7), min_size=1, max_size=5),
    text=st.text("ab/é %2F", max_size=40),
)
def test_indexed_search_matches_substring_search(values, text):
    text += values[0]
    large_masker = LARGE_MASKER.with_values(values).with_values(
        log_secrets=map("other-{}".format, range(50))
    )
    assert {*large_masker.restrict_to_text(text).values} == {
        *Masker((), values).restrict_to_text(text).values
    }
    assert values[0] not in large_masker.mask_text(text)


@given(batches=st.lists(st.lists(st.text("abc", min_size=3, max_size=5), max_size=8), max_size=20))
def test_incremental_and_merged_maskers_hold_same_values(batches):
    incremental = merged = DEFAULT_MASKER
    for batch in batches:
        incremental = incremental.with_values(batch)
        merged = Masker((), batch).merge(merged)
    expected = sorted({value for batch in batches for value in batch if len(value) > 3})
    for masker in incremental, merged, pickle.loads(pickle.dumps(merged)):
        assert sorted(masker.values) == sorted(masker.credentials) == expected


def test_overlapping_secrets_share_one_mask():
    assert Masker((), ["abcdef", "defghi", "cdef"]).mask_text("<abcdefghi> <cdef>") == "<***> <***>"
