"""Identifies whose credentials a boto3 session uses, so that the disk cache is never shared across credentials.

It goes by the session's settings and does not fetch the credentials, because their service may be out of reach.
"""

import os
import secrets
from weakref import WeakKeyDictionary

import boto3
import botocore.session
from botocore.credentials import Credentials

from ti_loader.storage.s3_clients import core_of, is_anonymous, loaded_credentials

_VARIABLES = (
    "AWS_ROLE_ARN",
    "AWS_ROLE_SESSION_NAME",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
)
_IN_PROFILE = "role_arn", "role_session_name", "source_profile", "credential_process", "sso_account_id", "sso_role_name"
_callers: WeakKeyDictionary[boto3.Session, str] = WeakKeyDictionary()


def caller_of(session: boto3.Session) -> str:
    """Return a text that is equal, in any process, for sessions that take their credentials from the same place."""
    return _callers.get(session) or _callers.setdefault(session, repr(_settings(session)))


def _settings(session: boto3.Session) -> object:
    if is_anonymous(session):
        return "anonymous"
    core, loaded = core_of(session), loaded_credentials(session)
    # Only fixed credentials are looked into, because reading the key of refreshable ones may send a request.
    fixed_by = loaded.method if type(loaded) is Credentials else None
    if loaded and fixed_by == "explicit":
        return loaded.access_key
    if _is_set_up_in_code(core, loaded):
        return secrets.token_hex(16)
    return [
        loaded.access_key if loaded and fixed_by == "env" else os.environ.get("AWS_ACCESS_KEY_ID"),
        core.instance_variables().get("profile"),  # A profile that is named in code wins over the environment's keys.
        *map(core.get_config_variable, ("profile", "config_file", "credentials_file")),
        *map(core.get_scoped_config().get, _IN_PROFILE),
        *map(os.environ.get, _VARIABLES),
    ]


def _is_set_up_in_code(core: botocore.session.Session, loaded: Credentials | None) -> bool:
    """Tell whether the program itself supplies the credentials, as with a role for each tenant.

    No setting then shows whose they are, so such a session must share its cache with no other.
    """
    providers = getattr(core.get_component("credential_provider"), "providers", ())
    if {type(provider).__module__ for provider in providers} != {Credentials.__module__}:
        return True
    methods = {provider.METHOD for provider in providers}
    if "role_arn" not in core.get_scoped_config():
        methods.discard("assume-role")
    return loaded is not None and getattr(loaded, "method", None) not in methods
