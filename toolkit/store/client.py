"""Requests to the objects below one URL. Only this file knows obstore, and only it sees credentials."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property, lru_cache
from typing import Any

from toolkit.config.paths import Url
from toolkit.errors import ToolkitError

# What tells one write of an object from all others: its tag and, in some stores, its generation.
Version = dict[str, str]
# obstore's own retries bridge a hiccup. Whoever can outlast an outage repeats the request.
_RETRIES = {"max_retries": 3, "retry_timeout": timedelta(seconds=8)}
_SECONDS_FOR_A_NOTE, _SECONDS_FOR_A_PIECE = 10, 120
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE and ~/.aws, or the machine's role",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, gcloud's application default, or the machine's service account",
    "az": "AZURE_STORAGE_ACCOUNT_NAME, with AZURE_STORAGE_ACCOUNT_KEY, a SAS token or the machine's identity",
}


class StoreError(ToolkitError):
    def __init__(self, url: Url, cause: str, advice: str) -> None:
        super().__init__(f"{url} cannot be used: {cause}. {advice}")
        self.cause = cause


class Unreachable(StoreError):
    may_pass = True


class Conflict(Exception):
    """The object was not as the write's condition said."""


@dataclass(frozen=True)
class Object:
    content: bytes
    version: Version
    # By the store's clock.
    written: datetime


class Client:
    """Names count from the URL."""

    def __init__(self, url: Url) -> None:
        self.url, self._prefix = url, f"{url.path}/" * bool(url.path)

    def get(self, name: str, is_large: bool = False) -> Object | None:
        try:
            with self._requesting(is_large) as bucket:
                found = bucket.get(self._prefix + name)
                facts = found.meta
                return Object(bytes(found.bytes()), _version(facts), facts["last_modified"])
        except FileNotFoundError:
            return None

    def put(self, name: str, content: bytes) -> None:
        with self._requesting(is_large=True) as bucket:
            bucket.put(self._prefix + name, content, use_multipart=False)

    def swap(self, name: str, content: bytes, expected: Version | None) -> Version:
        """Write only over that version or, for None, only a new object. Raises `Conflict` otherwise."""
        try:
            with self._requesting() as bucket:
                return _version(bucket.put(self._prefix + name, content, mode=expected or "create"))
        except FileNotFoundError:
            raise Conflict from None

    def delete(self, names: list[str]) -> None:
        with self._requesting(is_large=True) as bucket:
            try:
                bucket.delete([self._prefix + name for name in names])
            except FileNotFoundError:  # some stores mind a second delete, and then skip the rest
                for name in names if len(names) > 1 else ():
                    self.delete([name])

    def names_below(self, folder: str) -> list[str]:
        prefix = f"{self._prefix}{folder}/"
        with self._requesting() as bucket:
            return sorted(
                each["path"].removeprefix(prefix) for page in bucket.list(prefix, chunk_size=1000) for each in page
            )

    def holds_objects(self, folder: str) -> bool:
        """Some stores go on listing a folder after its last object is deleted."""
        with self._requesting() as bucket:
            return bool(next(iter(bucket.list(f"{self._prefix}{folder}/", chunk_size=1)), None))

    def children(self) -> tuple[list[str], list[str]]:
        """The folders and the objects right below the URL."""
        with self._requesting() as bucket:
            found = bucket.list_with_delimiter(self._prefix or None)
        paths = found["common_prefixes"], [each["path"] for each in found["objects"]]
        folders, objects = ([path.rpartition("/")[2] for path in each if path != self.url.path] for each in paths)
        return sorted(folders), sorted(objects)

    @cached_property
    def _buckets(self) -> tuple[Any, Any]:
        settings = tuple(
            sorted(item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_", "AZURE_")))
        )
        return _connect(self.url.of_bucket, settings)

    @contextmanager
    def _requesting(self, is_large: bool = False) -> Iterator[Any]:
        """obstore's messages quote the request and the reply, which may hold a token. So none is passed on."""
        bucket = self._buckets[is_large]
        from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

        try:
            yield bucket
        except (AlreadyExistsError, PreconditionError):
            raise Conflict from None
        except (BaseError, OSError) as error:
            if isinstance(error, FileNotFoundError) and not _lacks_the_bucket(str(error)):
                raise FileNotFoundError from None
            raise _explained(self.url, str(error)) from None
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # Rust's, which no module exports
                raise
            raise _lacking_credentials(self.url, "its settings are incomplete or malformed") from None


def _version(facts: Any) -> Version:
    return {key: facts[key] for key in ("e_tag", "version") if facts[key]}


@lru_cache
def _connect(bucket: Url, settings: tuple[tuple[str, str], ...]) -> tuple[Any, Any]:
    """One client for small objects and one for large. Runs share them while the environment's `settings` stand."""
    for name, value in settings:
        if value.isascii() and not value.isprintable() and not value.lstrip().startswith("{"):  # JSON may have lines
            raise StoreError(bucket, f"{name} holds a line break or a tab", "Export it without that.")
    try:
        from obstore.exceptions import BaseError
        from obstore.store import from_url

        options = _aws_options(bucket) if bucket.scheme == "s3" else {}
    except ImportError:
        raise StoreError(
            bucket, "object stores need more packages", "Install them: pip install 'toolkit[store]'"
        ) from None
    transport = options.pop("client_options", {}) | {"connect_timeout": timedelta(seconds=5)}
    try:
        small, large = (
            from_url(
                bucket,
                client_options=transport | {"timeout": timedelta(seconds=most)},
                retry_config=_RETRIES,
                **options,
            )  # type: ignore[call-overload]
            for most in (_SECONDS_FOR_A_NOTE, _SECONDS_FOR_A_PIECE)
        )
    except BaseError:
        raise _lacking_credentials(bucket, "its settings are incomplete or malformed") from None
    return small, large


def _aws_options(bucket: Url) -> dict[str, Any]:
    """obstore reads only variables. Profiles, single sign-on and roles are botocore's, which is slow to import."""
    get = os.environ.get
    endpoint = get("AWS_ENDPOINT_URL_S3") or get("AWS_ENDPOINT_URL") or get("AWS_ENDPOINT")
    options: dict[str, Any] = {}
    has_keys = (get("AWS_ACCESS_KEY_ID") and get("AWS_SECRET_ACCESS_KEY")) or get("AWS_SKIP_SIGNATURE")
    if not (has_keys and (get("AWS_REGION") or get("AWS_DEFAULT_REGION"))):
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.session import Session

        try:
            session = Session()
            profile = session.get_scoped_config()
            options |= {} if has_keys else {"credential_provider": _provider(bucket, session.get_credentials())}
        except (BotoCoreError, ClientError) as error:
            raise _lacking_credentials(bucket, f"the AWS profile cannot be used ({type(error).__name__})") from None
        region = get("AWS_REGION") or get("AWS_DEFAULT_REGION") or profile.get("region")
        options |= {"region": region} if region else {}
        endpoint = endpoint or profile.get("endpoint_url")
    if endpoint:
        if not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/\S*)?", endpoint):
            raise StoreError(bucket, "the endpoint is no web address", "Give AWS_ENDPOINT_URL as https://HOST:PORT.")
        options |= {"endpoint": endpoint, "client_options": {"allow_http": endpoint.startswith("http://")}}
    return options


def _provider(bucket: Url, credentials: Any) -> Any:
    """botocore renews a token shortly before its end, so obstore must ask often."""
    if credentials is None:
        raise _lacking_credentials(bucket, "no credentials were found")

    def provide() -> dict[str, Any]:
        try:
            access_key, secret_key, token = credentials.get_frozen_credentials()[:3]
        except Exception as error:  # botocore lets those of its helpers pass
            raise _lacking_credentials(bucket, f"the credentials cannot be renewed ({type(error).__name__})") from None
        expires_at = datetime.now().astimezone() + timedelta(minutes=8)
        return {"access_key_id": access_key, "secret_access_key": secret_key, "token": token, "expires_at": expires_at}

    provide()
    return provide


def _lacking_credentials(url: Url, cause: str) -> StoreError:
    return StoreError(url, cause, f"Check the credentials, which come from {_CREDENTIALS[url.scheme]}.")


def _lacks_the_bucket(message: str) -> bool:
    return _code_in(message) in ("NoSuchBucket", "ContainerNotFound")


def _code_in(message: str) -> str | None:
    return found[1] if (found := re.search(r"<Code>([A-Za-z]{1,40})</Code>", message)) else None


def _explained(url: Url, message: str) -> StoreError:
    found = re.search(r"status code: (\d{3})", message)
    status, code = int(found[1]) if found else None, _code_in(message)
    answer = " ".join(str(each) for each in (status, code) if each)
    if status == 404:
        return StoreError(url, f"there is no bucket '{url.bucket}'", "Check its name, or create it first.")
    if status == 301 or "incorrectly configured region" in message or code == "AuthorizationHeaderMalformed":
        return StoreError(url, "the bucket is in another region", "Set AWS_REGION to the bucket's.")
    if status in (401, 403) or code in ("ExpiredToken", "InvalidToken"):
        advice = f"They come from {_CREDENTIALS[url.scheme]}. A writer must be allowed to list, read, write and delete."
        return StoreError(url, f"the store refuses the credentials ({answer})", advice)
    if status and (status == 501 or (status < 500 and status not in (408, 429))):
        return StoreError(url, f"the store refuses the request ({answer})", "Check the URL and the store's settings.")
    if "token request" in message.lower() or "credential" in message.lower():
        return _lacking_credentials(url, "no credentials could be had")
    cause = f"the store is in trouble ({answer})" if status else "the store does not answer"
    return Unreachable(url, cause, "Check the network and the endpoint, and try again.")
