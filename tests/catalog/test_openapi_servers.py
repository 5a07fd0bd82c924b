"""Which of a document's servers may receive the credentials."""

import pytest

from fsm_tooluse.catalog._openapi.operation_codec import _is_same_site
from fsm_tooluse.testing import FlakyServer

SECURITY = {
    "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    "security": [{"token": []}],
}


@pytest.mark.parametrize(
    "options",
    [
        {"credentials": {"token": "secret-value"}},
        {"headers": {"X-Door": "secret-value"}},
        {"query": {"api_key": "secret-value"}},
        {"auth": lambda call: "secret-value"},
    ],
)
def test_operation_cannot_send_credentials_to_another_server(load_api, server, options):
    root = SECURITY | {"servers": [{"url": server.url}]}
    with FlakyServer() as other_server:
        operation = {"servers": [{"url": other_server.url}]}
        error = load_api(operation, root=root, base_url=None, **options).call("op").error
        assert (error.code, other_server.requests) == ("missing_base_url", [])
        assert other_server.url in error.message

        overrides = {"op": {"base_url": other_server.url}}
        load_api(operation, root=root, base_url=None, overrides=overrides, **options).call("op")
        load_api(operation, root=root, base_url=None).call("op")
        assert len(other_server.requests) == 2
    load_api({}, root=root, base_url=None, **options).call("op").unwrap()


@pytest.mark.parametrize(
    ("api_origin", "origin", "expected"),
    [
        ("https://api.shop.example", "https://uploads.shop.example", True),
        ("https://shop.example", "https://files.shop.example", True),
        ("https://api.shop.example", "http://uploads.shop.example", False),
        ("https://api.shop.example", "https://myshop.example", False),
        ("https://shop.hosting.example", "https://other.hosting.example", False),
        ("https://api.example", "https://other.example", False),
    ],
)
def test_only_https_on_same_domain_is_same_site(api_origin, origin, expected):
    assert _is_same_site(api_origin, origin) is expected
