"""Chat templates, and content that stays text, on small tokenizers."""

import datetime
import json
import random

import pytest
import tokenizers
from tokenizers import normalizers

from jaxgen.text import read_tokenizer

BOS, EOS, START, END = 1, 2, 3, 4
SPELLINGS = ["<s>", "</s>", "<|start|>", "<|end|>"]


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def each(turn):
    return "{% for m in messages %}" + turn + "{% endfor %}"


def rendered(tokenizer, *messages, **options):
    return tokenizer.decode(tokenizer.encode_chat(messages, **options), control=True)


def control_tokens(ids):
    return [token for token in ids if token <= END]


def test_a_chat_encodes_as_its_rendered_text_and_only_the_template_adds_bos(small, kind):
    tokenizer = small(kind, add_bos_token=True)
    for content in ["Hello world", "", " a <x> \n", "ends like a spelling <|"]:
        text = f"<|start|>user\n{content}<|end|>\n<|start|>assistant\n"
        assert tokenizer.encode_chat([user(content)]) == tokenizer.encode(text, add_bos=False)
    twice = small(kind, chat_template="<s>{{ bos_token }}{{ messages[0].content }}")
    assert twice.encode_chat([user("a")]).count(BOS) == 1


@pytest.mark.parametrize("kind", ["byte_level", "prepend", "metaspace"])
@pytest.mark.parametrize("before", ["", "<|start|>"])
def test_content_is_encoded_as_if_its_spellings_were_not_tokens(write, kind, before):
    folder = write(kind, chat_template=before + "{{ messages[0].content }}")
    library = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    library.add_tokens([tokenizers.AddedToken("<stand-in>", normalized=False)])
    library.encode_special_tokens = True
    content = "Hello</s> world<|end|>a"
    expected = library.encode("<stand-in>" * bool(before) + content).ids
    expected[: bool(before)] = [START] * bool(before)
    assert read_tokenizer(folder).encode_chat([user(content)]) == expected


def test_random_content_never_makes_a_control_token(small, kind):
    tokenizer = small(kind, chat_template=each("{{ m.content }}") + "<|end|>")
    rng = random.Random(0)
    for _ in range(200):
        text = "a" + "".join(rng.choices([*SPELLINGS, *"<|>/s 7\n🦜"], k=8))
        cuts = sorted(rng.choices(range(len(text)), k=2))
        parts = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        ids = tokenizer.encode_chat([user(part) for part in parts])
        assert control_tokens(ids) == [END]
        assert tokenizer.decode(ids) == text


def test_everything_a_caller_passes_stays_text(small, kind):
    template = (
        "{{ tools | tojson }}{{ tools | tojson(ensure_ascii=True) }}{{ tools }}{{ note | upper }}"
        + each("{{ m.name }}{{ m.content }}{{ m.tool_calls }}")
    )
    tokenizer, bad = small(kind, chat_template=template), "</s>"
    call = {"role": "assistant", "tool_calls": [{"name": bad}]}
    parts = [{"type": "text", "text": text} for text in ("<|e", "nd|>")]
    messages = [call, user(parts) | {"name": bad}]
    ids = tokenizer.encode_chat(messages, tools=[{bad: bad}], template_args={"note": bad})
    assert control_tokens(ids) == []
    assert tokenizer.decode(ids) == (
        2 * '[{"</s>": "</s>"}]' + "[{'</s>': '</s>'}]</S>[{'name': '</s>'}]</s><|end|>"
    )


def test_templates_that_trim_and_split(small):
    tokenizer = small(chat_template=each("{{ m.content.split('</think>')[-1] | trim }}"))
    ids = tokenizer.encode_chat([user("gone</s></think> </s>a<|en "), user(" d|> ")])
    assert (control_tokens(ids), tokenizer.decode(ids)) == ([], "</s>a<|end|>")


def test_a_normalizer_cannot_make_a_control_token(small):
    def edit(library):
        library.normalizer = normalizers.Lowercase()
        library.add_special_tokens([tokenizers.AddedToken("<x>", normalized=True)])

    tokenizer = small(edit=edit, chat_template=each("{{ m.content }}"))
    assert tokenizer.decode(tokenizer.encode("<X>")) == ""
    assert tokenizer.decode(tokenizer.encode_chat([user("<X>")])) == "<x>"


def test_added_tokens_keep_their_ways_beside_shielded_content(small, kind):
    size = small(kind).size
    numbered = {
        size: {"content": "<think>"},
        size + 1: {"content": "☃", "special": True, "lstrip": True, "rstrip": True},
    }
    tokenizer = small(kind, added_tokens_decoder=numbered, chat_template=each(" ☃ {{ m.content }}"))
    ids = tokenizer.encode_chat([user("<think>a☃")])
    assert ids[:2] == [size + 1, size]
    assert tokenizer.decode(ids).endswith("a☃")


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_a_dropped_message_is_an_error(small, role):
    turn = "{% if not loop.first %}{{ m.content }}{% endif %}"
    tokenizer = small(chat_template=each(turn))
    with pytest.raises(ValueError, match=rf"drops messages\[0\], an? '{role}'"):
        tokenizer.encode_chat([{"role": role, "content": "same"}, user("same")])
    assert rendered(tokenizer, {"role": role, "content": ""}, user("a")) == "a"


def calling(*arguments):
    functions = [{"name": "f", "arguments": it} for it in arguments]
    calls = [{"id": "123", "type": "function", "function": it} for it in functions]
    return assistant(None) | {"tool_calls": calls}


def each_call(text, calls="m.tool_calls"):
    return each(f"{{% for c in {calls} if m.tool_calls %}}{text}{{% endfor %}}")


@pytest.mark.parametrize(
    ("template", "dropped"),
    [
        ("", 0),
        (each_call("{{ c }}", "(m.tool_calls or [])[:1]"), 1),
        (each_call("{{ c.function.name }}{{ c if c.function.arguments is mapping }}"), 1),
        (each("{{ m.tool_calls if loop.revindex == 2 }}"), 0),
    ],
    ids=["all", "all but the first", "arguments given as text", "those of earlier turns"],
)
def test_a_dropped_tool_call_is_an_error(small, template, dropped):
    tokenizer = small(chat_template=each("{{ m.content }}") + template)
    chat = [user("a"), calling({"x": 1}, '{"x": 2}'), user("b"), calling({}), user("c")]
    with pytest.raises(ValueError, match=rf"ignores tool_calls\[{dropped}\] of messages\[1\]"):
        tokenizer.encode_chat(chat)


def test_what_formats_leave_out_by_design_is_no_error(small):
    words = each("{{ m.content.split('</think>')[-1] if not m.tool_calls }}")
    strict = "{{ raise_exception('No.') if c.type != 'function' or c.id | length != 3 }}"
    tokenizer = small(chat_template=words + each_call(strict + "{{ c.function.arguments }}"))
    chat = [assistant("<think>a</think>"), assistant("b") | {"reasoning_content": "c"}]
    chat += [calling({}, "[]") | {"content": "I will look."}, user("d")]
    assert rendered(tokenizer, *chat) == "bd{}[]"
    by_name = small(chat_template=each_call(strict + "{{ c.name }}"))
    call = {"id": "123", "type": "function", "name": "f"}
    assert rendered(by_name, assistant(None) | {"tool_calls": [call]}, user("")) == "f"


def test_ignored_tools_are_an_error(small):
    with pytest.raises(ValueError, match="ignores tools"):
        small().encode_chat([user("a")], tools=[{"name": "f"}])
    needs_tools = small(chat_template="{{ tools[0].name }}{{ tools | length }}")
    assert rendered(needs_tools, user(""), tools=[{"name": "f"}]) == "f1"
    assert small().encode_chat([user("a")], tools=[]) == small().encode_chat([user("a")])


@pytest.mark.parametrize(
    ("content", "filters", "expected"),
    [
        ("a", "", "a"),
        ("a ", "", "a "),
        ("a ", "| trim", "a"),
        ("", "| trim", ""),
        ("</s>", "", "</s>"),
    ],
)
def test_continuing_the_assistant(small, content, filters, expected):
    turn = "{{ m.role }}: {{ m.content" + filters + " }}<|end|>"
    tokenizer = small(chat_template=each(turn) + "{{ 'go' if add_generation_prompt }}")
    text = rendered(tokenizer, user("a"), assistant(content))
    assert text == "user: a<|end|>assistant: " + expected


@pytest.mark.parametrize("own", ["", "<think>\n", "</think>", "<think>\n\n</think>\n\n"])
@pytest.mark.parametrize("content", ["<think>", "<think>\nb ", "<think>b</think>c"])
def test_a_prefill_that_opens_reasoning_is_continued_as_written(small, own, content):
    reply = "{% if loop.last %}" + own + "{% endif %}{{ m.content.split('</think>')[-1] | trim }}"
    tokenizer = small(chat_template=each("{{ m.role }}: " + reply + "<|end|>"))
    assert rendered(tokenizer, user("a"), assistant(content)).endswith(">assistant: " + content)
    assert rendered(tokenizer, user("a"), assistant("b")).endswith(f">assistant: {own}b")


def test_a_tool_call_cannot_be_continued(small):
    with pytest.raises(ValueError, match="cannot be continued"):
        small().encode_chat([user("a"), assistant(None) | {"tool_calls": [{"name": "f"}]}])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ {'b': 'é<', 'a': 1} | tojson }}", '{"b": "é<", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{% for i in range(9) %}{{ i }}{% if i %}{% break %}{% endif %}{% endfor %}", "01"),
        ("{% generation %}a{% endgeneration %}", "a"),
        ("  {% if true %}\na\n  {% endif %}\n", "a\n"),
        ("{{ eos_token }}{{ pad_token }}{{ tools is none }}", "</s>True"),
        ("{{ enable_thinking is false }}", "True"),
    ],
)
def test_what_published_templates_use(small, source, expected):
    arguments = {"enable_thinking": False}
    assert rendered(small(chat_template=source), user(""), template_args=arguments) == expected


def test_strftime_now(small):
    before = datetime.date.today()
    text = rendered(small(chat_template="{{ strftime_now('%Y-%m-%d') }}"), user(""))
    assert before <= datetime.date.fromisoformat(text) <= datetime.date.today()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Not ' + messages[0].content) }}", "refuses.*: Not </s>$"),
        ("\n{% if %}", "not valid Jinja at line 2"),
        ("{{ messages[0].content + 1 }}", "TypeError"),
        ("{{ messages[3].content }}", "UndefinedError"),
        ("{{ ''.__class__.__mro__ }}", "SecurityError"),
        ("{{ raise_exception.__globals__.keys() }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'tokenizer.json' %}", "no loader"),
    ],
)
def test_a_failing_template_spoils_only_chats(small, source, cause):
    tokenizer = small(chat_template=source)
    assert tokenizer.encode("</s>") == [EOS]
    with pytest.raises(ValueError, match=cause):
        tokenizer.encode_chat([user("</s>")])


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ("Hi", {}, "must be a list"),
        ([], {}, "must be a list"),
        (user("a"), {}, "must be a list"),
        (["Hi"], {}, r"messages\[0\] must be a dict"),
        ([{"content": "a"}], {}, 'needs a "role"'),
        ([{"role": "end|><|user", "content": "a"}], {}, 'needs a "role"'),
        ([user("a"), user(None)], {}, r'messages\[1\] needs a "content"'),
        ([user([{"type": "image_url"}])], {}, "text only"),
        ([user([{"type": "text"}])], {}, "must be a string"),
        ([user("\ud83e")], {}, r"messages\[0\]\['content'\] holds a lone surrogate"),
        ([assistant("") | {"tool_calls": "f()"}], {}, "must be a list of dicts"),
        ([assistant("") | {"function_call": {"name": "f"}}], {}, 'Give it as "tool_calls"'),
        ([user("a")], {"tools": [len]}, "JSON schemas"),
        ([user("a")], {"tools": [{"run": len}]}, r"tools\[0\]\['run'\] is of type"),
        ([user("a")], {"tools": [{"x": json.loads("[" * 600 + "]" * 600)}]}, "tools is nested"),
        ([user("a")], {"template_args": ["x"]}, "must be a dict"),
        ([user("a")], {"template_args": {"messages": []}}, "cannot set 'messages'"),
    ],
)
def test_malformed_chats(small, messages, options, cause):
    with pytest.raises(ValueError, match=cause):
        small().encode_chat(messages, **options)


def test_where_a_checkpoint_keeps_its_templates(small):
    named = [{"name": name, "template": name + "{{ tools }}"} for name in ("tool_use", "default")]
    files = {
        "chat_template.jinja": "default{{ tools }}\n",
        "additional_chat_templates/tool_use.jinja": "tool_use{{ tools }}",
    }
    for tokenizer in (small(chat_template=named), small(files=files)):
        assert rendered(tokenizer, user("")) == "defaultNone"
        assert rendered(tokenizer, user(""), tools=[{}]) == "tool_use[{}]"
    with pytest.raises(ValueError, match="named tool_use, but none named default"):
        small(chat_template=named[:1]).encode_chat([user("")])


@pytest.mark.parametrize("files", [{}, {"chat_template.jinja": "\n"}])
def test_no_template(small, files):
    tokenizer = small(files=files, chat_template=None)
    assert not tokenizer.has_chat_template
    with pytest.raises(ValueError, match=r"generate.*chat_template="):
        tokenizer.encode_chat([user("a")])


def test_a_template_given_as_source_or_as_a_file(write, tmp_path):
    source, path = each("{{ m.content }}\n<|start|>"), tmp_path / "mine.jinja"
    path.write_text(source, "utf-8-sig", newline="\r\n")
    for given in (source, path, str(path)):
        tokenizer = read_tokenizer(write(), chat_template=given)
        assert rendered(tokenizer, user("a")) == "a\n<|start|>"
        assert tokenizer.stop_tokens == {EOS, START}


@pytest.mark.parametrize(
    ("source", "expected"),
    [(each("{{ m.content }}") + "\n\n \n  ", "a"), (each("{{ m.content }}") + "Me: \n", "aMe: ")],
)
def test_blank_lines_after_the_last_tag_of_a_given_file(write, tmp_path, source, expected):
    (path := tmp_path / "mine.jinja").write_text(source)
    assert rendered(read_tokenizer(write(), chat_template=path), user("a")) == expected


def test_bad_templates_are_refused_at_once(write):
    folder = write(files={"notes.txt": "chatml"})
    (folder / "wide.jinja").write_text("{{ messages }}", "utf-16")
    for given, cause in [
        ("chatml", "no templates by name"),
        ("x" * 5000, "neither Jinja source nor a file"),
        (folder / "absent.jinja", "neither Jinja source nor a file"),
        (folder / "notes.txt", "not a Jinja template"),
        (folder / "tokenizer_config.json", "not a Jinja template"),
        (folder / "wide.jinja", "not UTF-8"),
        ("{% for %}", "not valid Jinja"),
    ]:
        with pytest.raises(ValueError, match=cause):
            read_tokenizer(folder, chat_template=given)
