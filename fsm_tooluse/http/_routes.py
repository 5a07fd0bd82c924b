"""The proxy and the CA bundle for an origin. All backends read them by the rules of requests."""

import os
import ssl
from functools import lru_cache

import certifi
import msgspec
from requests import Session
from requests.utils import prepend_scheme_if_needed, select_proxy


class Route(msgspec.Struct, frozen=True):
    """How to connect to `origin`.

    Attributes:
        proxy: The proxy's URL, which may include a login.
        verify: The path of a CA bundle, True for the bundle of requests, or False.
    """

    origin: str
    proxy: str | None
    verify: bool | str

    @property
    def proxies(self) -> dict[str, str]:
        """`proxy` in the format that requests takes."""
        return {"all": self.proxy} if self.proxy else {}


def load_route(session: Session, origin: str) -> Route:
    """Merge the settings of `session` with the environment. This scans os.environ, and is slow."""
    settings = session.merge_environment_settings(
        origin, dict(session.proxies), True, session.verify, None
    )
    proxy = select_proxy(origin, settings["proxies"])
    proxy = prepend_scheme_if_needed(proxy, "http") if proxy else None
    return Route(origin, proxy, settings["verify"])


@lru_cache(maxsize=16)
def create_tls_context(verify: bool | str) -> ssl.SSLContext:
    """Create the shared context for `Route.verify`. Only a user's session disables checks."""
    path = verify if isinstance(verify, str) else certifi.where()
    if not os.path.exists(path):
        raise OSError(f"the CA bundle {path} does not exist")
    is_directory = os.path.isdir(path)
    context = ssl.create_default_context(
        cafile=None if is_directory else path, capath=path if is_directory else None
    )
    context.set_alpn_protocols(["http/1.1"])
    return context
