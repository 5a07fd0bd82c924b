"""Which values are secrets by name or by shape, and which stay replayable."""

import json

import pytest

from fsm_tooluse import Runtime, function_tool
from fsm_tooluse._redaction import DEFAULT_MASKER
from fsm_tooluse._serialization.snapshot import take_snapshot
from fsm_tooluse.http import ResilientSession
from fsm_tooluse.testing import FlakyServer, Reply
from tests.support import read_events

RANDOM = "h7Tq2Wm9Xc4" + "Rv8Ln3Bd6Ks1Pz5Fy0GjAa"
CARD = "4000056655665556"
IBAN = "GB82WEST12345698765432"
JWT = f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{RANDOM}"
UUID = "3f2b8c1e-9d4a-4b7e-8a21-5c6d7e8f9a0b"
SHAPES = [
    CARD,
    "4000 0566 5566 5556",
    "3782-822463-10005",
    "5555555555554444",
    "078-05-1120",
    IBAN,
    "GB82 WEST 1234 5698 7654 32",
    JWT,
    "AKIA" + "A1B2C3D4E5F6G7H8",
    *(
        prefix + RANDOM
        for prefix in ["sk_live_", "sk-", "sk-ant-", "ghp_", "xoxb-1", "AIza", "hf_"]
    ),
    f"-----BEGIN RSA PRIVATE KEY-----\n{RANDOM}\n-----END RSA PRIVATE KEY-----",
]


def mask(value):
    return take_snapshot(value, DEFAULT_MASKER).value


@pytest.mark.parametrize("secret", SHAPES, ids=lambda secret: secret[:9])
@pytest.mark.parametrize("template", ["{}", "use {}.", "first\n{} second", "é ({})", "a={}&b=1"])
def test_shape_is_masked_under_any_name(secret, template):
    masked = mask({"notes": [template.format(secret)]})["notes"][0]
    assert masked == template.format("***")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cardNumber", "1234"),
        ("cvc", 123),
        ("totp", "123456"),
        ("verification_code", "ab12"),
        ("user_ssn", "123456789"),
        ("national_id", "X1"),
        ("passport_number", "X1"),
        ("bank_account_number", 12345678),
        ("app_key", "abc"),
        ("acme_key", RANDOM),
        ("acmeKey", RANDOM),
        ("pin", "0042"),
        ("card", int(CARD)),
        ("number", int(CARD)),
        ("card", "4000000000000000006"),
    ],
)
def test_field_is_masked(name, value):
    assert mask({name: value}) == {name: "***"}

    assert str(value) not in DEFAULT_MASKER.mask_text(json.dumps({name: value}))


def test_number_of_card_object_is_masked():
    assert mask({"card": {"number": "4000000000000000006"}}) == {"card": {"number": "***"}}


@pytest.mark.parametrize(
    "arguments",
    [
        {"order": 4000000000000000006},
        {"order": "4000000000000000006"},
        {"note": "4000000000000000006"},
        {"order": CARD},
        {"orderIds": [CARD, int(CARD)]},
        {"tracking_number": CARD},
        {"elapsed": int(CARD)},
        {"note": f"see order {CARD}"},
        {"url": f"https://shop.example/v1/orders/{CARD}?order_id={CARD}"},
        {"url": f"https://shop.example/v1/{UUID}"},
        {"note": "4000056655665557"},
        {"ratio": f"0.{CARD}"},
        {"sku": "078-05-1120"},
        {"note": "GB83WEST12345698765432"},
        {"page_token": JWT, "cursor": JWT, "next_page_token": RANDOM},
        {"idempotency_key": RANDOM, "public_key": RANDOM, "s3_key": RANDOM, "id": RANDOM},
        {"acme_key": UUID, "config_key": "feature.checkout.enabled", "issue_key": "AB-12"},
        {"pin": 13, "issn": "0378-5955", "max_tokens": 100, "branch": "task-" + RANDOM},
    ],
    ids=str,
)
def test_ordinary_value_is_unchanged(arguments):
    assert mask(arguments) == arguments


def test_approver_sees_account_but_not_card():
    runtime = Runtime()
    runtime.add(function_tool(lambda **_: None, name="pay", effect="write", approval=True))
    call = runtime.call("pay", {"iban": IBAN, "card_number": CARD})
    assert json.loads(call.shown_for_approval()) == {"iban": IBAN, "card_number": "***"}


@pytest.mark.parametrize(
    "target", ["/a?app_key={}", "/a?acme_key={}", "/v6/{}/rates", "/key/{}", "/a/sk_live_{}/b"]
)
def test_session_masks_key_in_url(journal, target):
    with FlakyServer() as server:
        server.script(500)
        session = ResilientSession(Runtime(journal, retry=None), "api")
        session.get(server.url.rstrip("/") + target.format(RANDOM))
    assert read_events(journal)[-1]["dest"] == "FAILURE"
    assert RANDOM not in journal.read_text()


@pytest.mark.parametrize(
    "create_value",
    [
        lambda secret: [{"Name": "DB_PASSWORD", "Value": secret}],
        lambda secret: {"ParameterKey": "DBPassword", "ParameterValue": secret},
        lambda secret: {"header_name": "X-API-Key", "header_value": secret},
        lambda secret: ["mysql", "--password", secret, "--host", "db"],
        lambda secret: [*["-v"] * 31, "--api-key", secret, "last"],
        lambda secret: f"mysql --password {secret} --host db",
        lambda secret: f"sh -c 'login --token \"{secret}\"' now",
        lambda secret: f"Command ['login', '--client-secret', '{secret}'] failed",
        lambda secret: {"password_old": secret, "apiKey2": secret, "access_token_value": secret},
    ],
)
def test_value_is_masked_by_an_adjacent_name(create_value):
    assert mask(create_value("zq9-made-up")) == create_value("***")


def test_raw_header_is_masked():
    assert mask([(b"x-api-key", b"zq9-made-up")]) == [["x-api-key", "***"]]


@pytest.mark.parametrize(
    "value",
    [
        [{"Name": "REGION", "Value": "eu-1"}, {"name": "token", "total_value": 5}],
        ["psql", "--no-password", "shop1", "--password", "--host", "db1", "--max-token", "5"],
        "psql --no-password shop1 --password --host db1 --token $TOKEN --page-token p2",
        ["deploy", "--show-secrets", "prod1", "--ask-password", "site.yml"],
        "status --show-token prod1 && login --with-token | tee log; psql --password > out.txt",
        {"assetName": "Basic Attention Token", "assetValue": 120.5},
        "Pass the --token option, or --password.",
        {"token0": "0xA0b8", "token_value": 5},
    ],
    ids=str,
)
def test_value_after_an_ordinary_name_is_unchanged(value):
    assert mask(value) == value


def test_secret_is_masked_where_a_result_repeats_it(journal):
    result = {"reset_token": "zq9-made-up", "link": "https://shop.example/r/zq9-made-up", "id": 7}
    runtime = Runtime(journal)
    runtime.add(function_tool(lambda: result, name="reset", effect="read"))
    assert runtime.call("reset").result == result
    with FlakyServer() as server:
        server.script(Reply(200, result))
        ResilientSession(runtime, "api").get(server.url)
    assert "zq9" not in journal.read_text()
    assert journal.read_text().count("https://shop.example/r/***") == 2
