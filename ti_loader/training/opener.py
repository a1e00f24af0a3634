"""Opens and reads the files of a dataset, both in the main process and in a DataLoader's workers."""

from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, TypedDict

from ti_loader.errors import BadValueError
from ti_loader.storage import Blob, open_blob

if TYPE_CHECKING:
    from boto3 import Session

    from ti_loader.storage.s3_clients import SessionSettings


def contents(blob: Blob, limit: int) -> bytes:
    """Read a whole file and close it. One of more than `limit` bytes is refused."""
    try:
        if blob.size > limit:
            raise BadValueError(f"{blob.location} has {blob.size:,} bytes, past the limit of {limit:,}. Use less data.")
        return blob.read(0, blob.size)
    finally:
        blob.close()


class _PickledSession(TypedDict, total=False):
    """What is pickled in place of a boto3 session. Exactly one entry is present."""

    session: None  # There was no session.
    keys: tuple[str, str, str | None, str]  # The access key, the secret key, the token and the region.
    settings: "SessionSettings"


class FileOpener:
    """Opens paths and S3 addresses with one boto3 session.

    A session cannot be pickled. So a spawned worker gets the session's settings, and makes its own session from them.
    """

    def __init__(self, session: "Session | None") -> None:
        self.session = session

    def open(self, location: str) -> Blob:
        return open_blob(location, self.session)

    def __getstate__(self) -> _PickledSession:
        import boto3

        from ti_loader.storage import s3_clients

        session = self.session or boto3.DEFAULT_SESSION
        if session is None:
            return {"session": None}
        credentials = s3_clients.loaded_credentials(session)
        # A secret key may go down the pipe to a worker that is being started, but into no other pickle.
        if credentials and credentials.method == "explicit" and get_spawning_popen():
            keys = credentials.access_key, credentials.secret_key, credentials.token
            return {"keys": (*keys, session.region_name)}
        if credentials and credentials.method == "explicit":
            raise BadValueError(
                "This dataset's boto3 session was given a secret key, which does not belong in a pickle. "
                "Use a profile or the environment instead."
            )
        return {"settings": s3_clients.settings_of(session)}

    def __setstate__(self, state: _PickledSession) -> None:
        import boto3

        from ti_loader.storage import s3_clients

        self.session = None
        if "keys" in state:
            self.session = boto3.Session(*state["keys"])
        elif "settings" in state:
            self.session = s3_clients.session_with(**state["settings"])
