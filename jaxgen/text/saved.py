"""A tokenizer as a saved model keeps it: its vocabulary's file, and one file for all the rest."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jaxgen.text.tokenizer import Bos, Parts, Tokenizer
from jaxgen.text.vocabulary import AddedToken, Vocabulary
from jaxgen.text.vocabulary.tokenizer_json import JsonVocabulary
from jaxgen.text.vocabulary.tokenizer_model import SentencePieceVocabulary
from jaxgen_models.formats.files import CheckpointError, read_json

SAVED_FILE = "jaxgen_tokenizer.json"


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """The contents, by name, of files from which `read_tokenizer` makes this tokenizer again."""
    parts, vocabulary = tokenizer.parts, tokenizer.parts.vocabulary
    description = {
        "vocabulary": vocabulary.file,
        "space_after_added": vocabulary.space_after_added,
        "bos": asdict(parts.bos),
        "eos": parts.eos,
        "token_names": parts.token_names,
        "templates": parts.templates,
        "added_tokens": [asdict(token) for token in vocabulary.added.values()],
    }
    text = json.dumps(description, indent=1)
    return {vocabulary.file: vocabulary.content, SAVED_FILE: text.encode()}


def write_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    for name, content in tokenizer_files(tokenizer).items():
        (folder / name).write_bytes(content)


def saved_parts(folder: Path) -> Parts:
    saved = read_json(folder / SAVED_FILE)
    try:
        vocabulary, bos = _vocabulary(folder, saved), Bos(**saved["bos"])
        eos = [(token, source) for token, source in saved["eos"]]
        for token in (bos.token or 0, *(token for token, _ in eos)):
            if token not in range(vocabulary.size):
                raise ValueError(f"{token!r} is not one of the {vocabulary.size} ids")
        return Parts(vocabulary, dict(saved["templates"]), dict(saved["token_names"]), bos, eos)
    except CheckpointError:
        raise
    except (LookupError, OSError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{folder / SAVED_FILE} does not describe a tokenizer in that folder "
            f"({type(error).__name__}: {error}). Copy or save the model again."
        ) from None


def _vocabulary(folder: Path, saved: dict[str, Any]) -> Vocabulary:
    added = [AddedToken(**token) for token in saved["added_tokens"]]
    if saved["vocabulary"] == JsonVocabulary.file:
        path = folder / JsonVocabulary.file
        return JsonVocabulary(path.read_bytes(), added, origin=path)
    path, space = folder / SentencePieceVocabulary.file, saved["space_after_added"]
    return SentencePieceVocabulary(path.read_bytes(), added, origin=path, space_after_added=space)
