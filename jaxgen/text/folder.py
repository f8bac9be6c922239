"""Reading a tokenizer from a checkpoint's folder."""

from collections.abc import Iterable
from pathlib import Path

from jaxgen.text.saved import SAVED_FILE, saved_parts
from jaxgen.text.special import JSON_FILES, TOKENIZER_CONFIG, SpecialTokens
from jaxgen.text.template_source import TemplateSource, read_template
from jaxgen.text.tokenizer import Parts, Tokenizer
from jaxgen.text.vocabulary import Vocabulary
from jaxgen.text.vocabulary.tokenizer_json import JsonVocabulary
from jaxgen.text.vocabulary.tokenizer_model import SentencePieceVocabulary
from jaxgen_models.formats.files import CheckpointError

_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
TOKENIZER_FILES = (
    JsonVocabulary.file,
    SentencePieceVocabulary.file,
    SAVED_FILE,
    *JSON_FILES,
    *_TEMPLATE_FILES.values(),
)
"""Every file that `read_tokenizer` may read, relative to the folder."""


def read_tokenizer(
    folder: Path,
    *,
    add_bos: bool | None = None,
    stop_tokens: Iterable[int | str] = (),
    chat_template: TemplateSource | None = None,
) -> Tokenizer:
    """`add_bos` and `chat_template` replace what the files say; `stop_tokens` adds to it."""
    if (folder / SAVED_FILE).is_file():
        parts = saved_parts(folder)
    else:
        special = SpecialTokens(folder)
        templates = _own_templates(folder, special) if chat_template is None else {}
        vocabulary = _vocabulary(folder, special)
        names, bos, eos = (
            special.names(vocabulary),
            special.bos(vocabulary),
            special.eos(vocabulary),
        )
        parts = Parts(vocabulary, templates, names, bos, eos)
    return Tokenizer(parts, add_bos=add_bos, stop_tokens=stop_tokens, chat_template=chat_template)


def _vocabulary(folder: Path, special: SpecialTokens) -> Vocabulary:
    if (path := folder / JsonVocabulary.file).is_file():
        return JsonVocabulary(path.read_bytes(), special.declared(), origin=path)
    if (path := folder / SentencePieceVocabulary.file).is_file():
        legacy = special.setting(TOKENIZER_CONFIG, "legacy", bool) is not False
        return SentencePieceVocabulary(
            path.read_bytes(), special.declared(), origin=path, space_after_added=legacy
        )
    raise CheckpointError(
        f"{folder} has neither a tokenizer.json nor a tokenizer.model. Copy the tokenizer's files "
        "there from the model that this checkpoint was made from."
    )


def _own_templates(folder: Path, special: SpecialTokens) -> dict[str, str]:
    """A broken one fails at the first chat, so that the model can still complete raw prompts."""
    entries = special.setting(TOKENIZER_CONFIG, "chat_template", str, list) or []
    if isinstance(entries, str):
        entries = [{"name": "default", "template": entries}]
    sources = {}
    for entry in entries:
        match entry:
            case {"name": str(name), "template": str(source)}:
                sources[name] = source
            case _:
                raise CheckpointError(
                    f"In {folder / TOKENIZER_CONFIG}, each entry of chat_template should have a "
                    '"name" and a "template". Mend the file, or pass chat_template=.'
                )
    paths = {name: folder / file for name, file in _TEMPLATE_FILES.items()}
    sources |= {name: read_template(path) for name, path in paths.items() if path.is_file()}
    return {name: source for name, source in sources.items() if source.strip()}
