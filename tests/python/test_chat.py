"""Conversations and their chat templates, judged against transformers."""

import importlib.util
import json
import re
import shutil
from pathlib import Path

import pytest
import transformers

import chats
from chats import MARKED, PLAIN, ROWS, SAID, chat_template, marked, refusal, samples, says
from generating import write_reciter
from harness import assert_same_metrics, weft
from harness.tasks import write_rows


def reference(model, template, row):
    """The ids and the mask that transformers gives."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.parent)
    encoded = tokenizer.apply_chat_template(
        row["messages"],
        tools=row.get("tools"),
        chat_template=template,
        return_assistant_tokens_mask="generation %}" in template,
    )
    return {"ids": encoded["input_ids"], "scored": encoded.get("assistant_masks")}


def scored_texts(model, sample):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.parent)
    spans = re.finditer("1+", "".join(map(str, sample["scored"])))
    return [tokenizer.decode(sample["ids"][span.start() : span.end()]) for span in spans]


@pytest.fixture
def model(tiny_config, tmp_path):
    return chats.write_chat_model(tmp_path / "model", tiny_config)


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", ROWS)


def with_template(folder, source):
    (folder / "own.jinja").write_text(source)
    return {"data.chat-template": folder / "own.jinja"}


@pytest.mark.parametrize("kind", ["gpt2", "llama3", "llama2", "mistral"])
def test_ids_and_masks_are_those_of_transformers(kind, tiny_config, rows, tmp_path):
    model = chats.write_chat_model(tmp_path / "model", tiny_config, kind=kind)
    assert samples(model, rows) == [reference(model, MARKED, row) for row in ROWS]


def test_marks_cover_the_words_and_the_end_token_wherever_they_stand(model, rows, tmp_path):
    expected = [reference(model, MARKED, row) for row in ROWS]
    loose = MARKED.replace("{% endgeneration %}", "{{ '\n' }}{% endgeneration %}")
    for source in (
        MARKED,
        chat_template(marked(SAID) + "<|im_end|>"),
        # Gemma 4 marks the calls of every speaker, and so leaves empty marks before their endings.
        MARKED.replace("{{ m.role + '\n' }}", "{{ m.role + '\n' }}" + marked("")),
        loose.replace("<|im_end|>{% endif %}{{ '\n' }}", "<|im_end|>{{ '\n' }}{% endif %}"),
    ):
        assert samples(model, rows, with_template(tmp_path, source)) == expected


def test_a_template_that_rewrites_earlier_turns(model, tmp_path):
    """Only the last turn keeps its thinking, and it ends with another token."""
    turn = "{% if loop.last and not add_generation_prompt %}{{ m.content }}<|stop|>{% else %}"
    turn += "{{ m.content.split('</think>')[-1] }}<|im_end|>{% endif %}"
    source = chat_template(turn).replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}")
    row = {"messages": says("a", "<think>one</think><b>", " b ", "c", "", "<think>two</think>d")}
    rows = write_rows(tmp_path / "rows.jsonl", [row])
    [sample] = samples(model, rows, with_template(tmp_path, source), count=1)
    assert sample["ids"] == reference(model, source, row)["ids"]
    assert scored_texts(model, sample) == ["<b><|im_end|>", "c<|im_end|>", "two</think>d<|stop|>"]

    backwards = PLAIN.replace("in messages", "in messages[::-1]")
    assert "rows.jsonl:1: the chat template re" in refusal(
        model, rows, with_template(tmp_path, backwards)
    )


def test_what_the_model_never_writes_is_not_scored(model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": says("a", "b", "c", "d")}])
    # The first Llama 3 templates always end with a generation prompt.
    always_prompts = PLAIN.replace("if add_generation_prompt", "if true")
    # DeepSeek opens the thinking in the prompt, and only closes it in earlier turns.
    closes = chat_template("{{ '<think>' if loop.last else '</think>' }}" + SAID + "<|im_end|>")
    closes = closes.replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}")
    for source in (always_prompts, closes):
        [sample] = samples(model, rows, with_template(tmp_path, source), count=1)
        assert scored_texts(model, sample) == ["b<|im_end|>", "d<|im_end|>"]


def test_data_score_and_every_form_of_a_conversation(model, tmp_path):
    turns = says("a", "b", "c", "d", system="s")
    share_gpt = [
        {"from": {"user": "human", "assistant": "gpt"}[turn["role"]], "value": turn["content"]}
        for turn in turns[1:]
    ]
    forms = [
        {"messages": turns, "prompt": "unused"},
        {"conversations": share_gpt, "system": "s"},
        {"prompt": turns[:4], "completion": turns[4:]},
        {"instruction": "a", "input": "b", "output": "c"},
        {"instruction": "a", "input": "", "output": "c"},
    ]
    rows = write_rows(tmp_path / "rows.jsonl", forms)
    whole, shared, completed, with_input, without = samples(model, rows)
    assert whole == shared == reference(model, MARKED, {"messages": turns})
    assert completed["ids"] == whole["ids"]
    assert scored_texts(model, completed) == ["d<|im_end|>"]
    assert with_input == reference(model, MARKED, {"messages": says("a\n\nb", "c")})
    assert without == reference(model, MARKED, {"messages": says("a", "c")})
    assert samples(model, rows, {"data.score": "last"}, count=1) == [completed]
    [everything] = samples(model, rows, {"data.score": "all"}, count=1)
    assert everything["scored"] == [0] + [1] * (len(whole["ids"]) - 1)
    assert "assistant\n⟦b<|im_end|>⟧\n<|im_start|>user" in chats.show_data(model, rows).stdout


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% include 'config.json' %}", "the chat template failed"),
        ("{{ 'x' * 2 ** 31 }}", "more than 1 GiB"),
        ("{% for n in range(99999) %}{{ 'x' * 9999 }}{% endfor %}", "wrote more than"),
        ("{{ 9 ** (9 ** 9) }}", "more than 5 s"),
        ("{{ raise_exception('No \x1b[31m') }}", "No \\x1b[31m"),
        ("\n{% if %}", "failed in line 2"),
    ],
)
def test_a_template_is_confined(source, cause, model, rows, tmp_path):
    message = refusal(model, rows, with_template(tmp_path, source))
    assert "rows.jsonl:1: " in message
    assert cause in message
    assert not (tmp_path / "runs").exists()


def test_a_confined_template_has_the_filters_that_import_late(model, rows, tmp_path):
    source = "{{ '<b>&amp;</b>' | striptags }}{{ '\\N{EM DASH}' }}{{ [1] | pprint }}" + MARKED
    shown = samples(model, rows, with_template(tmp_path, source), count=1)
    assert shown == [reference(model, source, ROWS[0])]


def test_what_a_conversation_lacks_is_named(model, rows, tmp_path):
    assert "Jinja2" in refusal(model, rows, env={"WEFT_PYTHON": "false"})
    assert "data.chat-template" in refusal(model, rows, {"data.tokenizer": "bytes"})
    for messages, cause in [
        (says("a"), "no turn of the assistant"),
        ([{"role": "narrator", "content": "a"}], 'the role "narrator"'),
        ([{"role": "user", "text": "a"}], 'It has ["role", "text"]'),
        ([{"role": "user", "content": [{"type": "image"}]}], "not text"),
    ]:
        assert cause in refusal(model, write_rows(rows, [{"messages": messages}]))


def test_a_run_keeps_its_template_and_its_date(model, rows, new_run, tmp_path):
    source = "{{ strftime_now('%d %b %Y') }}" + PLAIN
    settings = {"data.train": rows, "data.sequence-length": 64, "train.steps": 2}
    settings |= with_template(tmp_path, source)
    unbroken, resumed = (new_run(model, settings) for _ in range(2))
    # These two zones never have the same date.
    west, east = {"TZ": "WEST+12"}, {"TZ": "EAST-14"}
    unbroken.train(env=west)
    resumed.train({"run.stop-at": 1}, env=west)
    with_template(tmp_path, PLAIN)
    assert "data.chat-template" in resumed.train(expect=2).stderr
    (tmp_path / "own.jinja").unlink()
    shutil.rmtree(resumed.dir / "cache")
    resumed.train(env=east, ranks=2)
    assert_same_metrics(resumed, unbroken)

    weft("export", resumed.dir, tmp_path / "out")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported.chat_template == source
    assert "chat_template" not in json.loads((tmp_path / "out/tokenizer_config.json").read_text())
    stops = json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"]
    assert exported.convert_tokens_to_ids("<|im_end|>") in stops


def test_generate_answers_in_the_template_and_stops_at_the_end_of_the_turn(model, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.parent)
    prompt = tokenizer.apply_chat_template(says("Hi", system="S"), add_generation_prompt=True)
    answer = tokenizer.encode("Yes<|im_end|>No", add_special_tokens=False)
    ids = prompt["input_ids"][1:] + answer
    reciter = write_reciter(tmp_path / "reciter", ids, len(tokenizer))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(model.parent / name, reciter)
    assert weft("generate", reciter, "--chat", "--system=S", "--prompt=Hi").stdout == "Yes\n"
    assert "--chat" in weft("generate", reciter, "--system=S", "--prompt=Hi", expect=2).stderr


def published(name):
    trl = importlib.util.find_spec("trl")
    if trl is None:
        pytest.skip("needs the published templates in the trl package")
    return (Path(trl.origin).parent / f"chat_templates/{name}.jinja").read_text()


def without_final_blanks(model, sample):
    """TRL's marks may include the newline after the end token, which the model never writes."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.parent)
    scored = list(sample["scored"])
    for span in re.finditer("1+", "".join(map(str, scored))):
        if not tokenizer.decode(sample["ids"][span.end() - 1]).strip():
            scored[span.end() - 1] = 0
    return sample | {"scored": scored}


@pytest.mark.parametrize(
    "name", ["smollm2", "llama3", "llama3_1", "qwen3", "mistral", "gemma3", "deepseekv3", "gptoss"]
)
def test_published_templates(name, tiny_config, tmp_path):
    """TRL has each template as published, and a copy with marks. Both must give TRL's masks."""
    original, training = published(name), published(f"{name}_training")
    specials = sorted(set(re.findall(r"<[|\uff5c][^<> ]+>|<\w+_of_turn>|</?think>", original)))
    kind = "mistral" if name == "mistral" else "llama3"
    model = chats.write_chat_model(tmp_path / "model", tiny_config, original, kind, specials)
    thinking = says("a", "<think>\none\n</think>\n\nb", "c", "<think>\ntwo\n</think>\n\nd")
    given = [*ROWS[:4], {"messages": thinking}]
    if name in ("llama3_1", "qwen3", "gptoss"):
        given.append(chats.TOOL_ROW)
    rows = write_rows(tmp_path / "rows.jsonl", given)
    expected = [without_final_blanks(model, reference(model, training, row)) for row in given]
    assert samples(model, rows, with_template(tmp_path, training), count=len(given)) == expected

    for row, sample, marks in zip(
        given, samples(model, rows, count=len(given)), expected, strict=True
    ):
        assert sample["ids"] == reference(model, original, row)["ids"]
        if sample["ids"] == marks["ids"]:
            assert sample == marks
            continue
        # TRL's copy keeps the thinking that the original drops from earlier turns.
        assert name in ("qwen3", "deepseekv3")
        ends = [text.split("</think>")[-1].lstrip() for text in scored_texts(model, marks)]
        assert [text.split("</think>")[-1].lstrip() for text in scored_texts(model, sample)] == ends
