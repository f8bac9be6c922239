"""Small tokenizers of each kind, trained here, and the real ones where they are to be had."""

import io
import json
import tempfile
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from jaxgen.text import read_tokenizer

CONTROL = ["<unk>", "<s>", "</s>", "<|start|>", "<|end|>"]
CORPUS = [
    "Hello world. The user asks, the assistant answers; the system is quiet.",
    "a b c <x> </y> |z| café ABCDEFGHIJ 0123456789 Hello world",
] * 5
CONFIG = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "additional_special_tokens": CONTROL[3:],
    "chat_template": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    ),
}


def byte_level():
    library = tokenizers.Tokenizer(models.BPE())
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    library.decoder = decoders.ByteLevel()
    options = {"special_tokens": CONTROL, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    library.train_from_iterator(CORPUS, trainers.BpeTrainer(show_progress=False, **options))
    return library.to_str()


def byte_fallback(metaspace):
    """SentencePiece as `tokenizer.json` has it: a space after every added token, or only first."""
    library = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    library.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    special = CONTROL + [f"<0x{byte:02X}>" for byte in range(256)]
    library.train_from_iterator(
        CORPUS, trainers.BpeTrainer(special_tokens=special, show_progress=False)
    )
    if not metaspace:
        library.pre_tokenizer = None
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        library.normalizer = normalizers.Sequence(steps)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    library.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    content = json.loads(library.to_str())
    return json.dumps(content | {"added_tokens": content["added_tokens"][: len(CONTROL)]})


def sentencepiece_model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        user_defined_symbols=CONTROL[3:],
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


@pytest.fixture(scope="session")
def vocabularies():
    """In each, ids 0 to 4 are `<unk>`, `<s>`, `</s>`, `<|start|>` and `<|end|>`."""
    return {
        "byte_level": ("tokenizer.json", byte_level().encode()),
        "prepend": ("tokenizer.json", byte_fallback(metaspace=False).encode()),
        "metaspace": ("tokenizer.json", byte_fallback(metaspace=True).encode()),
        "sentencepiece": ("tokenizer.model", sentencepiece_model()),
    }


@pytest.fixture(params=["byte_level", "prepend", "metaspace", "sentencepiece"])
def kind(request):
    return request.param


@pytest.fixture
def write(vocabularies, tmp_path):
    """Writes a checkpoint. `edit` changes its tokenizer.json, and keywords its tokenizer config."""

    def write(kind="byte_level", files=None, edit=None, **config):
        folder, (name, content) = Path(tempfile.mkdtemp(dir=tmp_path)), vocabularies[kind]
        (folder / name).write_bytes(content)
        if edit:
            library = tokenizers.Tokenizer.from_file(str(folder / name))
            edit(library)
            library.save(str(folder / name))
        for name, content in ({"tokenizer_config.json": CONFIG | config} | (files or {})).items():
            (folder / name).parent.mkdir(exist_ok=True)
            text = content if isinstance(content, str) else json.dumps(content)
            (folder / name).write_text(text, "utf-8")
        return folder

    return write


@pytest.fixture
def small(write):
    return lambda *arguments, **config: read_tokenizer(write(*arguments, **config))
