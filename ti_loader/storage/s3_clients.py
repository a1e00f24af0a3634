"""Makes boto3 sessions, and keeps one S3 client for each session and process."""

import os
import threading
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypedDict
from weakref import WeakKeyDictionary

import boto3
import botocore.session
from botocore.config import Config

from ti_loader.errors import TILoaderError
from ti_loader.threads.deadlines import stop_if_late
from ti_loader.threads.locks import after_fork
from ti_loader.threads.parallel import THREADS

if TYPE_CHECKING:
    from botocore.credentials import Credentials
    from mypy_boto3_s3 import S3Client

ATTEMPTS = 4  # How often a request is tried, unless boto3's settings say otherwise.
_locks: WeakKeyDictionary[boto3.Session, threading.Lock] = WeakKeyDictionary()
_clients: WeakKeyDictionary[boto3.Session, tuple[int, "S3Client"]] = WeakKeyDictionary()  # With its process id.
_endpoints: WeakKeyDictionary[boto3.Session, str] = WeakKeyDictionary()
after_fork(_locks.clear)


def _lock_of(session: boto3.Session) -> threading.Lock:
    """Return the lock that guards a session, which unlike its clients is not thread-safe.

    A search for credentials may hold this lock for a long time.
    """
    return _locks.setdefault(session, threading.Lock())


@lru_cache(maxsize=1)
def _session_for(_settings: frozenset[tuple[str, str]]) -> boto3.Session:
    return boto3.Session()


def default_session() -> boto3.Session:
    """Return the session for boto3's usual settings. A new one is made when an `AWS_` variable changes."""
    if boto3.DEFAULT_SESSION:
        return boto3.DEFAULT_SESSION
    return _session_for(frozenset((name, os.environ[name]) for name in os.environ if name.startswith("AWS_")))


def anonymous_session() -> boto3.Session:
    """Make a session for public buckets. It signs no request and looks for no credentials.

    Returns:
        A session to pass as `boto3_session`.

    Example:
        >>> from ti_loader.storage.s3 import anonymous_session
        >>> public = Registry("s3://bucket/embeddings", boto3_session=anonymous_session())
    """
    core = botocore.session.get_session()
    core.set_default_client_config(Config(signature_version=botocore.UNSIGNED))
    return boto3.Session(botocore_session=core)


def core_of(session: boto3.Session) -> botocore.session.Session:
    """Return the botocore session inside a boto3 session. boto3 has no public way to a profile's settings."""
    return session._session  # noqa: SLF001


def is_anonymous(session: boto3.Session) -> bool:
    return getattr(core_of(session).get_default_client_config(), "signature_version", None) is botocore.UNSIGNED


def loaded_credentials(session: boto3.Session) -> "Credentials | None":
    """Return the credentials that a session was given or has already found.

    This reads a private attribute, because the public method would start a search for them.
    """
    credentials: Credentials | None = vars(core_of(session))["_credentials"]
    return credentials


class SessionSettings(TypedDict):
    """The arguments of `session_with`."""

    anonymous: bool
    profile_name: str | None
    region_name: str | None


def settings_of(session: boto3.Session) -> SessionSettings:
    """Return what `session_with` needs to make an equivalent session in another process. It holds no secret."""
    anonymous = is_anonymous(session)
    credentials = None if anonymous else loaded_credentials(session)
    if credentials is not None and credentials.method == "explicit":
        raise TILoaderError(
            "This boto3 session was given a secret key, which does not belong in a pickle. Use a profile or the "
            "environment instead, or call use_textual_inversion_registry(None) before you pickle a pipeline."
        )
    profile = None if session.profile_name == "default" else session.profile_name
    return {"anonymous": anonymous, "profile_name": profile, "region_name": session.region_name}


def session_with(*, anonymous: bool, profile_name: str | None, region_name: str | None) -> boto3.Session:
    """Make a session from what `settings_of` returned."""
    return anonymous_session() if anonymous else boto3.Session(profile_name=profile_name, region_name=region_name)


def _config(session: boto3.Session) -> Config:
    """Return ti_loader's defaults for the options that the environment, the profile and the session leave unset."""
    core = core_of(session)
    profile, given = core.get_scoped_config(), core.get_default_client_config()

    def is_free(name: str) -> bool:
        return f"AWS_{name.upper()}" not in os.environ and name not in profile and not getattr(given, name, None)

    options: dict[str, Any] = {"max_pool_connections": 2 * THREADS, "connect_timeout": 5, "read_timeout": 20}
    for name in filter(is_free, ("request_checksum_calculation", "response_checksum_validation")):
        options[name] = "when_required"  # Several S3-compatible stores reject the CRC32 headers.
    if is_free("retries"):
        options["retries"] = {"mode": "standard"} if is_free("retry_mode") else {}
        options["retries"] |= {"total_max_attempts": ATTEMPTS} if is_free("max_attempts") else {}
    return Config(**options)


def has_client(session: boto3.Session) -> bool:
    return _clients.get(session, (None,))[0] == os.getpid()  # A client cannot cross a fork.


def client_of(session: boto3.Session) -> "S3Client":
    """Return the session's client. Making it looks for credentials, which may take requests of its own."""
    found = _clients.get(session)
    if found and found[0] == os.getpid():
        return found[1]
    with _lock_of(session):
        if not has_client(session):
            stop_if_late()  # Many may have queued here while the credentials were out of reach.
            client = session.client("s3", config=_config(session))
            client.meta.events.register("before-send.s3", stop_if_late)
            _clients[session] = os.getpid(), client
        return _clients[session][1]


def look_for_credentials_again(session: boto3.Session) -> None:
    """Drop the session's client, because one that was made while there were no credentials never finds any."""
    with _lock_of(session):
        _clients.pop(session, None)
    _session_for.cache_clear()


def endpoint_of(session: boto3.Session, seconds: float, late: Exception) -> str:
    """Return the URL that the session's requests go to. An unsigned client is asked, since it needs no credentials."""
    if session not in _endpoints:
        if not (lock := _lock_of(session)).acquire(timeout=seconds):
            raise late
        try:
            unsigned = session.client("s3", config=Config(signature_version=botocore.UNSIGNED))
        finally:
            lock.release()
        _endpoints[session] = unsigned.meta.endpoint_url
    return _endpoints[session]
