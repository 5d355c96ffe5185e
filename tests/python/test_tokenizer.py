"""`weft tokenize` against the tokenizers library."""

import gzip
import json
import os
import random

import pytest
from tokenizers import Tokenizer, models

import tokenizer_kinds as kinds
from harness import read_megatron, weft, write_megatron
from harness.hub import download_file

PUBLISHED = [
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]


def write_rows(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def tokenize(tokenizer, *arguments, folder, expect=0):
    """The documents' ids, or what a refusal says."""
    prefix = folder / "out" / "tokens"
    command = ["tokenize", "--tokenizer", tokenizer, "--output", prefix, *arguments]
    result = weft(*command, expect=expect)
    return result.stderr if expect else [ids.tolist() for ids in read_megatron(prefix)]


def assert_library_ids(file, texts, folder):
    library = Tokenizer.from_file(str(file))
    ours = tokenize(file, write_rows(folder / "rows.jsonl", texts), folder=folder)
    for text, ids, theirs in zip(texts, ours, library.encode_batch_fast(texts), strict=True):
        # Where the text spells out the template's BOS, the library has it twice.
        doubled = theirs.special_tokens_mask[:2] == [1, 0] and theirs.ids[0] == theirs.ids[1]
        assert ids == theirs.ids[doubled:], ascii(text[:300])


def hard_texts():
    long_word = "".join(random.Random(0).choices("etaoinsr", k=20_000))
    return [*kinds.SAMPLES, *kinds.real_text()[::4], long_word, *kinds.random_unicode(1000)]


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_each_kind_gives_the_librarys_ids(kind, tmp_path):
    assert_library_ids(kinds.save(kind, tmp_path) / "tokenizer.json", hard_texts(), tmp_path)


@pytest.mark.hub
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_tokenizers_give_the_librarys_ids(name, tmp_path):
    file = download_file(name, "tokenizer.json")
    assert_library_ids(file, hard_texts(), tmp_path)
    if "bert" in name:
        assert_library_pairs(file, 24, tmp_path)


def assert_library_pairs(file, length, folder):
    draw = random.Random(0)
    words = " ".join([*kinds.SAMPLES[2:9], kinds.real_text()[0][:2000]]).split(" ")
    texts = [" ".join(draw.choices(words, k=draw.randrange(1, 12))) + "." for _ in range(600)]
    pairs = [*zip(texts[:300], texts[300:], strict=True), *((text, text) for text in texts[:50])]
    pairs += [(text, None) for text in texts[:50]] + [("", "second"), ("first", "")]
    rows = (json.dumps({"text": a, "text_pair": b, "label": 0}) + "\n" for a, b in pairs)
    (folder / "pairs.jsonl").write_text("".join(rows))
    result = weft(file, folder / "pairs.jsonl", length, folder, program="labelled_samples")

    library = Tokenizer.from_file(str(file))
    bos = library.token_to_id("<s>")
    for pair, line in zip(pairs, result.stdout.splitlines(), strict=True):
        # A decoder's template has a BOS before each text, and weft keeps only the first.
        library.no_truncation()
        spare = library.encode(*pair).ids.count(bos) == 2
        library.enable_truncation(length + spare, strategy="longest_first")
        theirs = library.encode(*pair)
        ids, types = theirs.ids, theirs.type_ids
        if spare:
            at = ids.index(bos, 1)
            del ids[at], types[at]
        assert json.loads(line) == [ids, types], ascii(pair)


@pytest.mark.parametrize("length", [17, 32])
@pytest.mark.parametrize("kind", ["bert", "bert-cased", "gpt2", "llama2", "llama3"])
def test_pairs_get_the_librarys_template_types_and_truncation(kind, length, tmp_path):
    assert_library_pairs(kinds.save(kind, tmp_path) / "tokenizer.json", length, tmp_path)


@pytest.mark.parametrize("kind", ["llama3", "llama2", "tokens-across-words", "bert"])
def test_a_long_text_file_is_one_document_whatever_the_threads(kind, tmp_path):
    # Long enough to be split among threads, with a BOM and line ends that must go.
    piece = "\r\n".join([*kinds.SAMPLES[2:8], kinds.real_text()[0][:3000]])
    text = piece * (1_100_000 // len(piece.encode()))
    (tmp_path / "long.txt").write_bytes(text.encode("utf-8-sig"))
    folder = kinds.save(kind, tmp_path)
    ours = tokenize(folder, tmp_path / "long.txt", "--threads", 3, folder=tmp_path)
    same = ours == [kinds.make(kind).encode_batch_fast([text.replace("\r\n", "\n")])[0].ids]
    assert same


def test_the_bytes_tokenizer_keeps_a_bom_and_crlf(tmp_path):
    text = "a\r\n".encode("utf-8-sig")
    (tmp_path / "a.txt").write_bytes(text)
    assert tokenize("bytes", tmp_path / "a.txt", folder=tmp_path) == [list(text)]


def test_an_end_token_in_the_text_is_not_doubled(tmp_path):
    folder, library = kinds.save("llama3", tmp_path), kinds.make("llama3")
    texts = ["one", "<s>one<|end|>", "one<|end|>\n"]
    ours = tokenize(folder, write_rows(folder / "a.jsonl", texts), "--append-eos", folder=folder)
    assert ours == [library.encode(text).ids for text in ["one<|end|>"] * 2 + texts[2:]]

    # This file ends exactly where the threads would split it.
    (folder / "a.txt").write_bytes(b"a" * (2**19 - 1) + b"\0")
    assert len(tokenize("bytes", folder / "a.txt", "--append-eos", folder=folder)[0]) == 2**19


def test_files_equal_megatrons_byte_for_byte(tmp_path):
    texts = ["one", "", "three documents", "and a file\n"]
    write_rows(tmp_path / "a.jsonl", texts[:3])
    (tmp_path / "b.md").write_text(texts[3])
    folder = kinds.save("llama3", tmp_path)
    tokenize(folder, tmp_path / "a.jsonl", tmp_path / "b.md", "--append-eos", folder=tmp_path)
    library = kinds.make("llama3")
    end = library.token_to_id("<|end|>")
    write_megatron(tmp_path / "want", [[*library.encode(text).ids, end] for text in texts])
    for suffix in (".bin", ".idx"):
        ours = (tmp_path / "out" / f"tokens{suffix}").read_bytes()
        assert ours == (tmp_path / f"want{suffix}").read_bytes()


def test_a_vocabulary_of_120_000_is_written_as_int32(tmp_path):
    vocabulary = {chr(0x20000 + number): number for number in range(120_000)}
    Tokenizer(models.BPE(vocabulary, [])).save(str(tmp_path / "tokenizer.json"))
    ids = [0, 65_535, 65_536, 119_999]
    rows = write_rows(tmp_path / "a.jsonl", ["".join(chr(0x20000 + number) for number in ids)])
    assert tokenize(tmp_path, rows, folder=tmp_path) == [ids]
    assert read_megatron(tmp_path / "out" / "tokens")[0].dtype == "int32"


def test_merges_may_be_strings_or_pairs(tmp_path):
    spec = json.loads(kinds.make("gpt2").to_str())
    assert isinstance(spec["model"]["merges"][0], list)
    spec["model"]["merges"] = [" ".join(pair) for pair in spec["model"]["merges"]]
    del spec["model"]["type"]
    spec["truncation"] = {"max_length": 4, "strategy": "LongestFirst", "stride": 0}
    (tmp_path / "old.json").write_text(json.dumps(spec))
    rows = write_rows(tmp_path / "a.jsonl", kinds.SAMPLES)
    want = [kinds.make("gpt2").encode(text).ids for text in kinds.SAMPLES]
    assert tokenize(tmp_path / "old.json", rows, folder=tmp_path) == want


def added(content, **flags):
    return {"content": content, "special": False, "normalized": False, **flags}


def config(name, **settings):
    return {"tokenizer_config.json": {"tokenizer_class": name, **settings}}


GENERIC = "PreTrainedTokenizerFast"
NEW = {"1999": added("<a>", special=True), "10000": added("<b>", lstrip=True)}


@pytest.mark.parametrize(
    ("kind", "files"),
    [
        ("gpt2", config(GENERIC, added_tokens_decoder=NEW) | {"added_tokens.json": {"<c>": 7000}}),
        ("gpt2", config(GENERIC) | {"added_tokens.json": {"<b>": 7000, "<a>": 7001}}),
        ("gpt2", config(GENERIC, added_tokens_decoder={"1501": added("<pad>", special=True)})),
        ("gpt2", config(GENERIC, pad_token="e", eos_token="<b>", image_token="<a>")),
        ("gpt2", config(GENERIC, additional_special_tokens=["<c>", "<a>"], mask_token="<b>")),
        ("gpt2", config(GENERIC, extra_special_tokens={"tool_token": "<c>"})),
        ("gpt2", config(GENERIC) | {"special_tokens_map.json": {"sep_token": added("<a>")}}),
        ("gpt2", config(GENERIC, split_special_tokens=True, add_prefix_space=True)),
        ("gpt2", config("GPT2Tokenizer", add_prefix_space=True)),
        ("qwen", config("Qwen2Tokenizer", add_prefix_space=True)),
        ("llama2", config("LlamaTokenizer", legacy=False)),
        ("llama2", config("LlamaTokenizerFast", add_prefix_space=False)),
        ("mistral", config("LlamaTokenizer", legacy=True)),
        ("bert", config("BertTokenizer", do_lower_case=False, tokenize_chinese_chars=False)),
        ("bert-cased", config("BertTokenizerFast", strip_accents=False)),
    ],
)
def test_side_files_change_the_ids_as_in_transformers(kind, files, tmp_path):
    from transformers import AutoTokenizer

    kinds.make(kind).save(str(tmp_path / "tokenizer.json"))
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    texts = [*kinds.SAMPLES[2:9], " the <a>one <b> <c><|end|>two <pad> <tool_call> New Word"]
    ours = tokenize(tmp_path, write_rows(tmp_path / "a.jsonl", texts), folder=tmp_path)
    assert ours == AutoTokenizer.from_pretrained(tmp_path)(texts)["input_ids"]
    assert ours != [kinds.make(kind).encode(text).ids for text in texts]


def test_side_settings_that_are_not_followed_are_named(tmp_path):
    folder, rows = kinds.save("llama2", tmp_path), write_rows(tmp_path / "a.jsonl", ["a"])

    def notes(**settings):
        settings.setdefault("tokenizer_class", "LlamaTokenizer")
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return weft("tokenize", "--tokenizer", folder, "--output", folder / "out", rows).stderr

    assert not notes(add_bos_token=True, add_eos_token=False)
    named = notes(add_bos_token=False, add_eos_token=True, legacy=True, auto_map=["a.B", None])
    assert "add_bos_token, add_eos_token, auto_map, legacy" in named
    kinds.save("smollm2", folder)
    assert "tokenizer_class" in notes(tokenizer_class="GPT2Tokenizer")
    kinds.save("bert", folder)
    roles = {"cls_token": "[CLS]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
    assert not notes(tokenizer_class="BertTokenizer", **roles)
    assert ", ".join(roles) in notes(
        tokenizer_class="BertTokenizer", **dict.fromkeys(roles, "[PAD]")
    )


def test_where_the_end_token_comes_from(tmp_path):
    rows = write_rows(tmp_path / "a.jsonl", [""])
    folder = kinds.save("gpt2", tmp_path / "model")
    end = kinds.make("gpt2").token_to_id("<|end|>")
    (folder / "config.json").write_text('{"eos_token_id": [7, 8]}')
    assert tokenize(folder, rows, "--append-eos", folder=tmp_path) == [[end]]
    assert tokenize(folder, rows, "--append-eos", "--eos", "<s>", folder=tmp_path) == [[0]]
    assert "<eos>" in tokenize(folder, rows, "--eos", "<eos>", folder=tmp_path, expect=2)
    (folder / "tokenizer_config.json").unlink()
    assert tokenize(folder, rows, "--append-eos", folder=tmp_path) == [[7]]
    word = kinds.make("gpt2").decode([7])
    plain = write_rows(tmp_path / "b.jsonl", [word * 9])
    assert tokenize(folder, plain, folder=tmp_path) == [kinds.make("gpt2").encode(word * 9).ids]
    (folder / "config.json").unlink()
    assert "--eos" in tokenize(folder, rows, "--append-eos", folder=tmp_path, expect=2)


@pytest.mark.parametrize(
    ("part", "change", "name"),
    [
        ("normalizer", {"type": "Precompiled"}, "Precompiled"),
        ("pre_tokenizer", {"type": "UnicodeScripts"}, "UnicodeScripts"),
        ("model", {"type": "Unigram"}, "Unigram"),
        ("model", {"dropout": 0.1}, "dropout"),
        ("model", {"merges": ["no such"]}, "lacks"),
        ("model", {"vocab": 3}, "tokenizer.json"),
        ("post_processor", {"type": "RobertaProcessing"}, "RobertaProcessing"),
        ("decoder", {"type": "CTC"}, "CTC"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(part, change, name, tmp_path):
    spec = json.loads(kinds.make("gpt2").to_str())
    spec[part] = {**(spec[part] or {}), **change}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    rows = write_rows(tmp_path / "a.jsonl", ["text"])
    assert name in tokenize(tmp_path, rows, folder=tmp_path, expect=2)
    assert not (tmp_path / "out").exists()


def test_a_late_fault_leaves_the_old_output_and_nothing_else(tmp_path):
    good = write_rows(tmp_path / "good.jsonl", ["ab"])
    assert tokenize("bytes", good, folder=tmp_path) == [[97, 98]]
    rows = b'{"text": "fine"}\n' * 100_000
    (tmp_path / "bad.jsonl.gz").write_bytes(gzip.compress(rows + b'{"text": "cut'))
    message = tokenize("bytes", good, tmp_path / "bad.jsonl.gz", folder=tmp_path, expect=2)
    assert "bad.jsonl.gz:100001" in message
    assert sorted(os.listdir(tmp_path / "out")) == ["tokens.bin", "tokens.idx"]
    assert read_megatron(tmp_path / "out" / "tokens")[0].tolist() == [97, 98]
