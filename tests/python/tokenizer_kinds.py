"""Small tokenizers that are put together as the published ones are, and text to try them on."""

import functools
import json
import random
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from harness import REPOSITORY

SAMPLES = [
    "",
    " ",
    "Hello, world! It's 3.14159 o'clock; THEY'LL say we've   waited 1234567 years.\n",
    "def f(x):\r\n\treturn {'a': x**2}  # comment\n\n\n    pass \n \n",
    "👩‍👩‍👧‍👦 🇳🇿 👍🏽 ❤️ 🫨🫩 emoji🙂next",
    "自然言語処理は面白い。今天天气很好，我们去公园。한국어 형태소 분석 ｶﾀｶﾅ 𠀀𱍐's",  # noqa: RUF001
    "e\u0301 é a\u0323\u0307 a\u0307\u0323 Z\u0351\u036b\u0343\u036a",
    "\u1112\u1161\u11ab \uac00\u11a7",
    "Ünïcödé İstanbul ΟΔΟΣ ǅ ß ﬁ Ⅻ ½ ٣٤٥ हिन्दी ภาษาไทย Привет, мир! 'ſ",  # noqa: RUF001
    "a" + " " * 3000 + "b" + "\n" * 100 + " \t" * 50,
    "\x00\x01\x7f\u0085\u00a0\u180e\u200b\u2028\u3000\ufeff\ufffd\ue000\U0010ffff x",
    "<s>one</s> <s> two [MASK]<|end|><|end|>x <|en <tool>a <tool_call>b  <pad>  c New Word ▁ ▁a",
    "x" * 300 + " " + "the" * 400 + " " + "=" * 500,
]

# Llama 3's; Qwen's differs in taking one digit at a time.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK_V3 = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",  # noqa: RUF001
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]
QWEN3_5 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
GPT_OSS = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK_LLM = [
    "[\r\n]",
    r"\s?[A-Za-zµÀ-ÖØ-öø-ƺΆΈ-ΊЀ-ҁ]+",
    "\\s?[!-/:-~\uff01-\uff0f\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[一-龥ࠀ-一가-퟿]+",
]


@functools.cache
def real_text() -> list[str]:
    """This project's prose and code."""
    files = [*REPOSITORY.glob("docs/*.md"), *REPOSITORY.glob("src/data/*.cpp")]
    return [file.read_text() for file in sorted(files)]


def random_unicode(count: int, seed: int = 0) -> list[str]:
    draw = random.Random(seed)
    spans = [(0, 0x80), (0x20, 0x21), (0x61, 0x7B), (0x80, 0x250), (0x300, 0x370), (0x370, 0x3100)]
    spans += [(0x1100, 0x1200), (0x3100, 0xD800), (0xE000, 0x20000), (0x20000, 0x110000)]
    words = [" the", "'s", "\n", "  ", "12", "<s>", "<|end|>", "<pad>", "\u2581"]

    def part() -> str:
        if draw.random() < 0.2:
            return draw.choice(words)
        return chr(draw.randrange(*draw.choice(spans)))

    return ["".join(part() for _ in range(draw.randrange(40))) for _ in range(count)]


def _train(tokenizer: Tokenizer, trainer: trainers.Trainer) -> Tokenizer:
    tokenizer.train_from_iterator([*real_text()[:12], *SAMPLES * 3], trainer)
    return tokenizer


def _splits(*patterns: str) -> list[pre.PreTokenizer]:
    return [pre.Split(Regex(pattern), "isolated") for pattern in patterns]


def _bos() -> processors.PostProcessor:
    return processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 0)])


def _byte_level(*first, regex=False, space=False, normalizer=None, **model) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(**model))
    tokenizer.normalizer = normalizer
    last = pre.ByteLevel(add_prefix_space=space, use_regex=regex)
    tokenizer.pre_tokenizer = pre.Sequence([*first, last]) if first else last
    tokenizer.decoder = decoders.ByteLevel()
    # SmolLM2's alphabet lacks some bytes too.
    alphabet = sorted(pre.ByteLevel.alphabet())[: -20 if first and regex else None]
    trainer = trainers.BpeTrainer(
        vocab_size=1500, initial_alphabet=alphabet, special_tokens=["<s>"], show_progress=False
    )
    return _train(tokenizer, trainer)


def _llama3() -> Tokenizer:
    spec = json.loads(_byte_level(*_splits(WORDS), ignore_merges=True).to_str())
    del spec["model"]["merges"][::7]  # Leaves words that only ignore_merges finds.
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), _bos()])
    return tokenizer


def _sentence_piece(metaspace: pre.PreTokenizer | None, fallback=True, across=False) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=fallback))
    # As in Llama 2, tokens may be runs of spaces. With `across` they may also span words.
    words = pre.Split(Regex("▁*[^▁\n]{0,24}" if not across else ".{1,24}"), "isolated")
    tokenizer.pre_tokenizer = pre.Sequence([pre.Metaspace(split=False), words])
    specials = ["<s>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(
        vocab_size=1500, limit_alphabet=120, special_tokens=specials, show_progress=False
    )
    spec = json.loads(_train(tokenizer, trainer).to_str())
    del spec["added_tokens"][3:]
    # Merges converted from SentencePiece are not in the order of their making.
    merges = spec["model"]["merges"]
    merges[:200] = random.Random(0).sample(merges[:200], 200)
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.pre_tokenizer = metaspace
    if metaspace is None:
        tokenizer.normalizer = norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])
    tokenizer.post_processor = _bos()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def _bert(lowercase: bool) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = norm.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    )
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    trainer = trainers.WordPieceTrainer(
        vocab_size=1500, special_tokens=specials, show_progress=False
    )
    return _train(tokenizer, trainer)


def _other_splits() -> Tokenizer:
    return _byte_level(
        pre.Split(Regex(r"[\p{L}\d\s]+|\p{P}|\p{S}"), "removed", invert=True),
        pre.Split("\n", "merged_with_previous"),
        pre.Split(Regex(r"\s"), "merged_with_next"),
        pre.Punctuation("contiguous"),
        pre.Digits(False),
        space=True,
        normalizer=norm.Sequence([norm.NFKC(), norm.Lowercase(), norm.Replace(Regex("x+"), "x")]),
    )


def _gemma() -> Tokenizer:
    tokenizer = _sentence_piece(None, across=True)
    tokenizer.normalizer = norm.Replace(" ", "\u2581")
    tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    return tokenizer


KINDS = {
    "gemma": _gemma,
    "gpt-oss": lambda: _byte_level(*_splits(GPT_OSS), ignore_merges=True),
    "qwen3.5": lambda: _byte_level(*_splits(QWEN3_5), normalizer=norm.NFC()),
    "gpt2": lambda: _byte_level(regex=True),
    "smollm2": lambda: _byte_level(pre.Digits(True), regex=True),
    "llama3": _llama3,
    "qwen": lambda: _byte_level(*_splits(WORDS.replace("{1,3}", "")), normalizer=norm.NFC()),
    "deepseek-v3": lambda: _byte_level(*_splits(*DEEPSEEK_V3), normalizer=norm.Sequence([])),
    "deepseek-llm": lambda: _byte_level(*_splits(*DEEPSEEK_LLM), pre.Digits(True)),
    "llama2": lambda: _sentence_piece(None),
    "mistral": lambda: _sentence_piece(pre.Metaspace(prepend_scheme="first", split=False)),
    "tokens-across-words": lambda: _sentence_piece(None, across=True),
    "metaspace-with-unk": lambda: _sentence_piece(pre.Metaspace(), fallback=False),
    "bert": lambda: _bert(lowercase=True),
    "bert-cased": lambda: _bert(lowercase=False),
    "other-splits": _other_splits,
}


@functools.cache
def make(kind: str) -> Tokenizer:
    """Shared: do not edit."""
    tokenizer = KINDS[kind]()
    tokenizer.add_special_tokens(["<|end|>", AddedToken("<pad>", lstrip=True, rstrip=True)])
    tokenizer.add_tokens(["<tool", "<tool_call>", "New Word"])
    return tokenizer


def save(kind: str, folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    make(kind).save(str(folder / "tokenizer.json"))
    config = {"eos_token": {"__type": "AddedToken", "content": "<|end|>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
