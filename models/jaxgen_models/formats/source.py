"""Finds a checkpoint's files: in a folder, or on the Hugging Face hub by way of its cache."""

import contextlib
import fnmatch
import json
import os
import warnings
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import huggingface_hub as hub

from jaxgen_kernels.folders import cache_folder
from jaxgen_models.formats.files import FORMATS, CheckpointError, unreadable_format
from jaxgen_models.formats.gguf.header import MAGIC
from jaxgen_models.formats.gguf.splits import part_names
from jaxgen_models.formats.safetensors import INDEX_FILE, SINGLE_FILE, weight_files

_CONFIG = "config.json"


class _UnreachableError(CheckpointError):
    """The hub gave no answer at all."""


class Source:
    """A checkpoint whose files appear in `folder` as they are asked for.

    `name` is a folder, a GGUF file, `OWNER/REPOSITORY`, or `OWNER/REPOSITORY/FILE.gguf`. What the
    hub's cache holds is used without asking the hub, unless `revision` is given.
    """

    def __init__(
        self, name: str | os.PathLike[str], revision: str | None = None, anchor: str = _CONFIG
    ) -> None:
        """`anchor` is the file that a repository must have."""
        path, self._name = Path(name).expanduser(), os.fspath(name)
        self._is_local = os.path.exists(path)
        self.gguf_files: list[str] = []
        """Those that make up a GGUF model, relative to `folder`. The first is already there."""
        if self._is_local and revision is not None:
            kind = "folder" if path.is_dir() else "file"
            raise CheckpointError(f"{name} is a {kind}, so it has no revision {revision!r}.")
        if os.path.isdir(path):
            self.folder = path
        elif self._is_local:
            if not _is_gguf(path):
                raise CheckpointError(f"{name} is neither a folder nor a GGUF file. {FORMATS}.")
            self.folder, self.gguf_files = path.parent, part_names(path.name)
        elif self._name.startswith(("https://", "http://")):
            raise CheckpointError(f"{name} is a web address. Name a path, or OWNER/REPOSITORY.")
        elif not isinstance(name, str) or not _may_be_on_hub(name):
            raise CheckpointError(f"There is no {'file' if _is_gguf(path) else 'folder'} {name}.")
        else:
            *repository, file = name.split("/", 2)
            if len(repository) == 2:
                self._name, self.gguf_files = "/".join(repository), part_names(file)
            self.folder = self._snapshot(next(iter(self.gguf_files), anchor), revision)

    def fetch(self, files: Iterable[str]) -> None:
        """Downloads those of the files that the repository has."""
        for file in () if self._is_local else files:
            if not (self.folder / file).exists() and file in self._listing:
                with self._explained(file, self.folder.name):
                    hub.hf_hub_download(self._name, file, revision=self.folder.name)

    def fetch_matching(self, pattern: str) -> None:
        self.fetch(() if self._is_local else fnmatch.filter(self._listing, pattern))

    def fetch_weights(self) -> None:
        self.fetch([SINGLE_FILE, INDEX_FILE])
        if not (self._is_local or {SINGLE_FILE, INDEX_FILE} & set(self._listing)):
            raise unreadable_format(self._name, self._listing, SINGLE_FILE)
        self.fetch(weight_files(self.folder))

    def _snapshot(self, file: str, revision: str | None) -> Path:
        """The folder that `file` arrives in. It is named after a commit, so all come from one."""
        with self._explained(file, revision):
            found = None if revision else hub.try_to_load_from_cache(self._name, file)
            if not isinstance(found, str):
                found = hub.hf_hub_download(self._name, file, revision=revision)
        return Path(found).parents[file.count("/")]

    @cached_property
    def _listing(self) -> list[str]:
        """The commit's files. Only this, and never a failed download, shows that one is absent."""
        folder = cache_folder("listings")
        record = folder and folder / f"{self._name.replace('/', '--')}@{self.folder.name}.json"
        with contextlib.suppress(OSError, ValueError):
            if record:
                return list(json.loads(record.read_bytes()))
        try:
            with self._explained("list of files", self.folder.name):
                files = hub.list_repo_files(self._name, revision=self.folder.name)
        except _UnreachableError:
            weights = self.gguf_files or weight_files(self.folder)
            if not all((self.folder / file).exists() for file in weights):
                raise
            message = f"The hub is out of reach, so {self.folder} is taken to be complete."
            warnings.warn(message, stacklevel=1)  # another program filled it
            return [file.name for file in self.folder.iterdir()]
        with contextlib.suppress(OSError):
            if record:
                record.write_text(json.dumps(files))
        return files

    @contextlib.contextmanager
    def _explained(self, file: str, revision: str | None) -> Iterator[None]:
        from huggingface_hub import errors

        kind = CheckpointError
        try:
            yield
            return
        except errors.RemoteEntryNotFoundError:
            files: list[str] = []
            with contextlib.suppress(Exception):  # they only add a hint to the error
                files = hub.list_repo_files(self._name, revision=revision)
            raise unreadable_format(self._name, files, file) from None
        except errors.GatedRepoError:
            cause = "is gated"
            remedy = f"Accept its terms at huggingface.co/{self._name}, then run `hf auth login`"
        except errors.RevisionNotFoundError:
            cause, remedy = f"has no revision {revision!r}", "Name a branch, a tag or a commit"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            cause = "is neither a folder nor a repository on the hub"
            remedy = "Check the name; for a private repository, run `hf auth login`"
        except Exception as error:  # the hub passes on those of whichever HTTP library it uses
            cause = f"is not a folder, and its {file} is not in the cache"
            failure = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
            if isinstance(failure, errors.HfHubHTTPError):
                status = failure.response.status_code
                remedy = f"The hub answered {status}: check the name and your access to it"
            else:
                kind, reason = _UnreachableError, type(failure or error).__name__
                remedy = f"The hub is out of reach ({reason}). Run this again once it is not"
        raise kind(f"{self._name} {cause}. {remedy}.")


def _is_gguf(path: Path) -> bool:
    """By its name, or else by its content: some programs store models under their hashes."""
    if path.suffix.lower() == ".gguf":
        return True
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False


def _may_be_on_hub(name: str) -> bool:
    if name.startswith((".", "/", "~")):
        return False
    if _is_gguf(Path(name)):  # if its folder is here, a file in that is meant
        return not os.path.isdir(Path(name).parent) and ".." not in name.split("/")
    return name.count("/") <= 1
