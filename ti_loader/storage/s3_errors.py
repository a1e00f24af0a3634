"""Translates botocore's errors into ti_loader's, with advice on what to do."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from botocore import exceptions
from botocore.parsers import ResponseParserError
from urllib3.exceptions import ProtocolError

from ti_loader.errors import AccessError, NotFoundError, TILoaderError, UnavailableError
from ti_loader.storage.base import MissingOrForbiddenError

_PERMISSIONS = {
    "PutObject": "s3:PutObject",
    "DeleteObject": "s3:DeleteObject and s3:DeleteObjectVersion",
    "ListObjectsV2": "s3:ListBucket",
    "ListObjectVersions": "s3:ListBucketVersions",
}
_KMS = re.compile(r"kms:|\bKMS\b|customer master key")  # A denial by KMS has the code of any other.


def status_of(error: exceptions.ClientError) -> int:
    """Return the HTTP status of a refused request, or 0 if it has none."""
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def not_from_s3(uri: str) -> UnavailableError:
    """Make the error for a reply that S3 would never send. It counts as an outage."""
    return UnavailableError(
        f"The answer for {uri} did not come from S3, but perhaps from a gateway or a login page. Check the endpoint "
        "and the network."
    )


@contextmanager
def refusals(uri: str) -> Iterator[None]:
    """Turn a botocore error in the block into a `TILoaderError` about this address."""
    try:
        yield
    except exceptions.ClientError as error:
        raise _explained(error, uri) from error
    except ResponseParserError as error:
        raise not_from_s3(uri) from error
    except exceptions.NoCredentialsError as error:  # botocore says the same when an instance's role is out of reach.
        raise UnavailableError(
            f"No AWS credentials were found for {uri}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, run "
            "`aws configure`, or pass boto3_session."
        ) from error
    except exceptions.CredentialRetrievalError as error:
        raise UnavailableError(f"Cannot get the AWS credentials for {uri}: {error}") from error
    # Older releases of botocore let urllib3's error through when an error page is cut short.
    except (exceptions.ConnectionError, exceptions.HTTPClientError, ProtocolError) as error:
        raise UnavailableError(f"Cannot reach S3 for {uri}: {error}. Check the network and the endpoint.") from error
    except exceptions.BotoCoreError as error:
        raise TILoaderError(f"Cannot use {uri}: {error}") from error


def _explained(error: exceptions.ClientError, uri: str) -> TILoaderError:
    code, status = error.response["Error"].get("Code"), status_of(error)
    said = f"{code}: {str(error.response['Error'].get('Message')).rstrip('.')}"
    if code == "NoSuchBucket":
        return TILoaderError(f"The bucket of {uri} does not exist. Check its name and the endpoint.")
    if code in ("NoSuchKey", "NoSuchVersion"):
        return NotFoundError(f"The key {uri} does not exist. Check its spelling: keys are case-sensitive.")
    if status == 404 and code in (None, "", "404"):
        return not_from_s3(uri)
    if code in ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken"):
        return TILoaderError(f"S3 rejected the credentials for {uri} ({code}). Check or renew them.")
    if code == "RequestTimeTooSkewed":
        return TILoaderError(f"S3 refused {uri} ({said}). Set this machine's clock.")
    if status in (401, 403):
        return _denial(code, said, error.operation_name, uri)
    if status == 412:
        return UnavailableError(f"{uri} was overwritten while it was being read. Try again.")
    if status == 429 or (status >= 500 and status not in (501, 507)):
        return UnavailableError(f"S3 is overloaded or failing for {uri} ({code}). Try again later.")
    return TILoaderError(f"S3 refused {uri} ({said}).")


def _denial(code: str | None, said: str, operation: str, uri: str) -> AccessError:
    """Explain a 401 or a 403, naming the permission that is missing where that can be told."""
    if _KMS.search(said):
        advice = "These credentials need kms:Decrypt on the bucket's key, and kms:GenerateDataKey to write."
    elif code == "InvalidObjectState":
        advice = "It is in an archive, such as Glacier: restore it first."
    elif code not in ("AccessDenied", "401", "403"):
        advice = "Check the bucket and the account."
    elif operation in _PERMISSIONS:
        advice = f"These credentials need {_PERMISSIONS[operation]}, and no policy or lock may forbid it."
    else:
        return MissingOrForbiddenError(
            f"Access denied: {uri} is missing or not permitted. These credentials need the permission "
            "s3:GetObject; without s3:ListBucket, S3 answers the same for a missing key."
        )
    return AccessError(f"S3 refused {uri} ({said}). {advice}")
