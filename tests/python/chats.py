"""Chat templates, conversations, and tiny models that have them."""

import json
import shutil

from tokenizers import Tokenizer

import tokenizer_kinds as kinds
from harness import weft
from harness.runs import as_options

SPECIALS = ["<|im_start|>", "<|im_end|>", "<|stop|>"]
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
SAID = "{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}"


def chat_template(turn):
    """`turn` renders the assistant's message `m` after its header."""
    return (
        "{{ bos_token }}" + TOOLS + "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
        "{% if m.role == 'assistant' %}" + turn + "{% else %}{{ m.content }}<|im_end|>{% endif %}"
        "{{ '\n' }}{% endfor %}" + PROMPT
    )


def marked(text):
    return "{% generation %}" + text + "{% endgeneration %}"


PLAIN = chat_template(SAID + "<|im_end|>")
MARKED = chat_template(marked(SAID + "<|im_end|>"))


def says(*contents, system=None):
    """The user and the assistant take turns."""
    turns = [{"role": ["user", "assistant"][n % 2], "content": c} for n, c in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


ARGUMENTS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}}
WEATHER = {"name": "weather", "description": "Tells <it>", "parameters": ARGUMENTS}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
TOOL_ROW = {
    "messages": [
        *says("How warm is it?"),
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "21"},
        {"role": "assistant", "content": "It is 21 °C."},
        *says("Thanks", "Gladly."),
    ],
    "tools": [{"type": "function", "function": WEATHER}],
}
ROWS = [
    {"messages": says("Hi", "Hello there.")},
    {"messages": says("2 + 2?", "4", "And é😀?", "日本語 too", "Bye", "Bye", system="Be brief.")},
    {"messages": says("Say nothing", "", "", "You said nothing.")},
    {"messages": says("Lines", "\n\n  one\ntwo \n", "Tags", "<b>bold</b>")},
    TOOL_ROW,
]


def write_chat_model(folder, tiny_config, template=PLAIN, kind="llama3", specials=SPECIALS):
    """A config and a tokenizer, without weights."""
    # With trimmed offsets, transformers gives no mask to a turn that begins with a space.
    spec = kinds.make(kind).to_str().replace('"trim_offsets":true', '"trim_offsets":false')
    tokenizer = Tokenizer.from_str(spec)
    tokenizer.add_special_tokens(["<s>", *specials])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}
    config |= {"eos_token": "<|end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    shutil.copy(tiny_config("llama", vocab_size=tokenizer.get_vocab_size()), folder)
    return folder / "config.json"


def show_data(model, data, settings=None, *flags, count=5, **launch):
    """Runs `weft show-data` beside `data`, on the samples in file order."""
    deck = data.parent / "show.ini"
    deck.write_text("[data]\nshuffle = false\nsequence-length = 2048\n")
    options = as_options({"model.path": model, "data.train": data, **(settings or {})})
    return weft(
        "show-data", deck, f"--samples={count}", *flags, *options, cwd=deck.parent, **launch
    )


def samples(model, data, settings=None, *flags, **launch):
    output = show_data(model, data, settings, "--json", *flags, **launch).stdout
    return [json.loads(line) for line in output.splitlines()]


def refusal(model, data, settings=None, *flags, **launch):
    return show_data(model, data, settings, *flags, expect=2, **launch).stderr
