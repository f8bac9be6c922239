"""A checkpoint's tokenizer: prompts and chats to ids, ids to text, and the tokens that stop."""

import operator
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, SupportsIndex

from jaxgen.prefixes import shared_length
from jaxgen.text.messages import Message, checked_messages, checked_text, checked_tools, map_strings
from jaxgen.text.template import ChatTemplate
from jaxgen.text.template_source import TemplateSource, given_template
from jaxgen.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Bos:
    """Whether a raw prompt begins with the BOS token, and why."""

    token: int | None
    added: bool
    reason: str

    def overridden(self, add_bos: bool | None) -> "Bos":
        if add_bos is None:
            return self
        if not isinstance(add_bos, bool):
            raise ValueError(f"add_bos must be True, False or None, not {add_bos!r}.")
        if add_bos and self.token is None:
            raise ValueError("add_bos=True, but this tokenizer has no BOS token. Leave it out.")
        return Bos(self.token, add_bos, f"add_bos={add_bos} was passed")


@dataclass(frozen=True)
class Parts:
    """All that a checkpoint says about text, whatever its format."""

    vocabulary: Vocabulary
    templates: Mapping[str, str]
    """Jinja source, by name."""
    token_names: Mapping[str, str]
    """The spellings of `bos_token`, `eos_token` and so on."""
    bos: Bos
    eos: Sequence[tuple[int, str]]
    """Each id that is named as an end, with the place that names it."""


class Tokenizer:
    def __init__(
        self,
        parts: Parts,
        *,
        add_bos: bool | None = None,
        stop_tokens: Iterable[int | str] = (),
        chat_template: TemplateSource | None = None,
    ) -> None:
        """`add_bos` and `chat_template` replace what `parts` say; `stop_tokens` adds to it."""
        if chat_template is not None:
            parts = replace(parts, templates={"default": given_template(chat_template)})
        vocabulary = parts.vocabulary
        template = ChatTemplate(parts.templates, parts.token_names) if parts.templates else None
        self._vocabulary, self._template = vocabulary, template
        self._pieces: dict[int, bytes] = {}
        self.bos = parts.bos.overridden(add_bos)
        self.size = vocabulary.size
        """One more than the highest id. An output head may have more rows, as padding."""
        self.has_chat_template = template is not None
        self.drops_leading_space = vocabulary.drops_leading_space

        stops = list(parts.eos)
        if template and (closing := template.end_of_turn(vocabulary.control_spellings)):
            stops.append((self.token_id(closing), "chat template"))
        if isinstance(stop_tokens, str) or not isinstance(stop_tokens, Iterable):
            stop_tokens = [stop_tokens]
        added = [(self.token_id(token), "stop_tokens") for token in stop_tokens]
        self.parts = replace(parts, bos=self.bos, eos=[*parts.eos, *added])
        """What makes this same tokenizer with no options."""
        stops += added
        self.stop_tokens = frozenset(token for token, _ in stops)
        self.stop_sources: Mapping[int, tuple[str, ...]] = {
            stop: tuple(dict.fromkeys(source for token, source in stops if token == stop))
            for stop in sorted(self.stop_tokens)
        }

    @cached_property
    def gaps(self) -> tuple[range, ...]:
        """The runs of ids below `size` that no token has."""
        doubtful = range(self._vocabulary.gapless, self.size)
        unused = {token for token in doubtful if not self._vocabulary.spelling(token)}
        starts = sorted(token for token in unused if token - 1 not in unused)
        stops = sorted(token + 1 for token in unused if token + 1 not in unused)
        return tuple(map(range, starts, stops))

    def encode(self, text: str, *, add_bos: bool | None = None, control: bool = True) -> list[int]:
        """The ids of a raw prompt. Unless `control`, a control token's spelling stays text."""
        bos, text = self.bos.overridden(add_bos), checked_text(text, "The prompt")
        if control:
            tokens = self._vocabulary.encode(text)
        else:
            shielded = self._vocabulary.control_spellings.shield(text)
            tokens = self._vocabulary.encode_shielded(shielded)
        if bos.added and bos.token is not None:
            tokens.insert(0, bos.token)
        return self._one_bos_at_most(tokens)

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The ids that ask for the assistant's reply, or for more of it if it has the last word.

        Only the template writes control tokens. Whatever the arguments spell stays text.
        """
        template, *chat = self._shielded(messages, tools, template_args)
        return self._encode_rendered(template.prompt(*chat))

    def encode_reply(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> tuple[list[int], int]:
        """The ids of a chat that ends with the assistant's finished turn, and where that begins.

        The turn ends with the token that stops generation. A token that spans the join is in it.
        """
        template, *chat = self._shielded(messages, tools, template_args)
        if len(messages) < 2 or messages[-1]["role"] != "assistant":
            raise ValueError("The last message must be the assistant's, and must follow another.")
        prompt, tokens = map(self._encode_rendered, template.exchange(*chat))
        start = shared_length(prompt, tokens)
        for end, token in enumerate(tokens[start:], start + 1):
            sources = self.stop_sources.get(token)  # what a user adds may be ordinary text
            if sources and (sources != ("stop_tokens",) or not self.piece(token)):
                return tokens[:end], start
        return tokens, start

    def decode(self, ids: Iterable[SupportsIndex], *, control: bool = False) -> str:
        """The text of these ids, with control tokens only if `control`."""
        # An array comes to the host in one transfer, not one per element.
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if isinstance(ids, str) or not isinstance(ids, Iterable):
            raise ValueError(f"decode takes a list of token ids, not {reprlib.repr(ids)}.")
        text = b"".join(self.piece(token, control=control) for token in ids)
        return text.removeprefix(b" " * self.drops_leading_space).decode(errors="replace")

    def token_id(self, token: SupportsIndex | str) -> int:
        """The id of a token that is given by its id or its spelling."""
        if not isinstance(token, str):
            return self._checked_id(token)
        found = self._vocabulary.find(checked_text(token, "The token"))
        if found is None:
            raise ValueError(
                f"{token!r} is not one token of this vocabulary. Give an id, or a token as the "
                "vocabulary spells it. To stop at any text, use stop=."
            )
        return found

    def spelling(self, token: SupportsIndex) -> str:
        """The token as the vocabulary writes it, such as `▁world` or `<0x0A>`."""
        return self._vocabulary.spelling(self._checked_id(token))

    def piece(self, token: SupportsIndex, *, control: bool = False) -> bytes:
        """The bytes that a token adds to running text: none for a control token, unless asked."""
        token = self._checked_id(token)
        if token in self._vocabulary.control:
            return self.spelling(token).encode() if control else b""
        if token not in self._pieces:
            self._pieces[token] = self._vocabulary.piece(token)
        return self._pieces[token]

    def _shielded(
        self, messages: object, tools: object, template_args: object
    ) -> tuple[ChatTemplate, Any, Any, Any]:
        """The template, and its checked arguments, in which no control token can be read."""
        if self._template is None:
            raise ValueError(
                "This model has no chat template, so it is probably a base model. Use generate "
                "with a plain prompt, or load it with chat_template= (Jinja source or a file)."
            )
        if not isinstance(template_args, Mapping | None):
            raise ValueError(f"template_args must be a dict, not {reprlib.repr(template_args)}.")
        shield = self._vocabulary.control_spellings.shield
        return (
            self._template,
            map_strings(shield, checked_messages(messages), "messages"),
            map_strings(shield, checked_tools(tools), "tools"),
            map_strings(shield, template_args or {}, "template_args"),
        )

    def _encode_rendered(self, text: str) -> list[int]:
        text = checked_text(text, "The chat template's output")
        return self._one_bos_at_most(self._vocabulary.encode_shielded(text))

    def _checked_id(self, token: SupportsIndex) -> int:
        try:
            number = operator.index(token)
        except TypeError:
            number = None
        if number is None or isinstance(token, bool) or not 0 <= number < self.size:
            raise ValueError(
                f"{reprlib.repr(token)} is not a token id: this vocabulary's are the integers "
                f"from 0 to {self.size - 1}."
            )
        return number

    def _one_bos_at_most(self, tokens: list[int]) -> list[int]:
        leading = next((i for i, t in enumerate(tokens) if t != self.bos.token), len(tokens))
        return tokens[max(leading - 1, 0) :]
