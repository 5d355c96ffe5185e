"""`weft generate` against transformers and the tokenizers library."""

import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import tokenizer_kinds
from harness import finish, random_tokens, start, tasks, weft
from harness.hub import download
from harness.models import write_config

PROMPT = [2, 17, 201, 45, 45, 130, 9, 88]  # It starts with the BOS that the tokenizer adds.
WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
NO_END = {"eos_token_id": None, "bos_token_id": None}


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    return tasks.write_word_tokenizer(tmp_path_factory.mktemp("words"))


def spell(ids):
    return " ".join(tasks.SPECIALS[n] if n < len(tasks.SPECIALS) else f"w{n}" for n in ids)


def generate(model, words, *options, prompt=PROMPT, **launch):
    return weft(
        "generate", model, "--tokenizer", words, "--prompt", spell(prompt[1:]), *options, **launch
    )


def new_ids(result, words, prompt=PROMPT):
    tokenizer = tasks.read_tokenizer(words)
    return [tokenizer.token_to_id(word) for word in result.stdout.split()][len(prompt) - 1 :]


def greedy_ids(model, count, prompt=PROMPT, **options):
    import torch

    inputs = torch.tensor([prompt])
    seen = torch.ones_like(inputs)
    out = model.generate(
        inputs, attention_mask=seen, max_new_tokens=count, do_sample=False, **options
    )
    return out[0, len(prompt) :].tolist()


def write_scripted_model(folder, positions, head):
    """A GPT-2 whose logits at position p are always head @ LayerNorm(positions[p])."""
    (vocabulary, width), length = head.shape, len(positions)
    shape = {"n_embd": width, "n_layer": 1, "n_inner": 1, "n_positions": length}
    write_config(
        folder, "gpt2", vocab_size=vocabulary, tie_word_embeddings=False, **shape, **NO_END
    )
    shapes = weft("inspect", folder / "config.json", "--json").last_json()["tensors"]
    weights = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    weights["transformer.wpe.weight"][:] = positions
    weights["transformer.ln_f.weight"][:] = 1
    weights["lm_head.weight"][:] = head
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_reciter(folder, ids, vocabulary=259):
    """A model that answers position p with ids[p]."""
    head = np.random.default_rng(0).choice([-1, 1], (vocabulary, 64))
    return write_scripted_model(folder, head[ids], head)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        pytest.param("gpt2", {"scale_attn_by_inverse_layer_idx": True}, marks=pytest.mark.nccl),
        ("llama", {"num_key_value_heads": 1, "head_dim": 12}),
        ("mistral", {"sliding_window": 5}),
        ("qwen2", WINDOW),
        pytest.param("qwen3", {"rope_scaling": YARN}, marks=pytest.mark.nccl),
        pytest.param("mixtral", {}, marks=pytest.mark.nccl),
        ("qwen3_moe", {}),
        ("deepseek", {}),
    ],
)
def test_greedy_ids_equal_transformers(words, tmp_path, family, changes):
    from harness import deepseek, reference
    from harness.models import write_model

    # A wider start than usual, or the likeliest token would hardly depend on the earlier ones.
    write_model(tmp_path, family, initializer_range=0.4, **changes, **NO_END)
    expected = greedy_ids((deepseek if family == "deepseek" else reference).load(tmp_path), 40)
    assert len(set(expected)) > 10
    result = generate(tmp_path, words, "--max-tokens=40", "--precision=fp32")
    assert new_ids(result, words) == expected
    assert "the limit of --max-tokens, after 40 new tokens" in result.stderr


@pytest.mark.nccl
def test_bf16_chooses_tokens_that_fp32_finds_nearly_as_likely(tiny_model, words):
    import torch

    from harness import reference

    model = tiny_model("qwen3", **NO_END)
    ids = new_ids(generate(model, words, "--max-tokens=40", "--precision=bf16"), words)
    logits = reference.load(model)(torch.tensor([PROMPT + ids])).logits[0, len(PROMPT) - 1 : -1]
    assert len(ids) == 40
    assert (logits.max(1).values - logits[range(40), ids]).max() < 0.05


def test_a_repetition_penalty_from_generation_config_equals_transformers(words, tmp_path):
    from harness import reference
    from harness.models import write_model

    model = reference.load(write_model(tmp_path, "gpt2", **NO_END))
    asked = {"repetition_penalty": 1.3, "max_new_tokens": 30, "num_beams": 2, "min_length": 0}
    (tmp_path / "generation_config.json").write_text(json.dumps(asked))
    result = generate(tmp_path, words, "--precision=fp32")
    assert new_ids(result, words) == greedy_ids(model, 30, repetition_penalty=1.3)
    assert new_ids(result, words) != greedy_ids(model, 30)
    assert "passes over num_beams of generation_config.json" in result.stderr


def test_sampling_follows_the_distribution_of_transformers(words, tmp_path):
    import torch
    import transformers

    count, logits = 3000, np.random.default_rng(0).normal(size=259)
    direction = np.tile([1, -1], 4)
    positions = np.tile(direction, (len(PROMPT) + count, 1))
    model = write_scripted_model(tmp_path, positions, np.outer(logits, direction) / 8)
    asked = {"do_sample": True, "temperature": 0.6, "top_k": 12, "top_p": 0.3}
    (tmp_path / "generation_config.json").write_text(json.dumps(asked))

    def sample(*options):
        return new_ids(generate(model, words, "--precision=fp32", *options), words)

    scores = torch.tensor(logits)[None]
    for warper in (
        transformers.TemperatureLogitsWarper(0.6),
        transformers.TopKLogitsWarper(12),
        transformers.TopPLogitsWarper(0.8),
    ):
        scores = warper(None, scores)
    expected = count * scores.softmax(1)[0].numpy()
    ids = sample("--top-p=0.8", f"--max-tokens={count}")
    counts = np.bincount(ids, minlength=len(logits))
    assert 3 < np.count_nonzero(expected) < 12
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all()

    assert sample("--top-p=0.8", "--seed=0") == ids[:256] != sample("--top-p=0.8", "--seed=1")
    assert set(sample("--temperature=0")) == {logits.argmax()}


def test_it_stops_at_an_end_token_or_the_last_position(words, tmp_path):
    script = list(range(100, 120))
    model = write_reciter(tmp_path, script)
    answer = script[len(PROMPT) - 1 :]
    result = generate(model, words)
    assert new_ids(result, words) == answer
    assert "the model's last position" in result.stderr
    assert "only 20 positions" in generate(model, words, prompt=[2] + [9] * 20, expect=2).stderr

    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [115, 110, 17]}')
    result = generate(model, words)
    assert new_ids(result, words) == answer[: answer.index(110)]
    assert "the end token" in result.stderr
    assert new_ids(generate(model, words, "--eos=w117"), words) == answer[: answer.index(117)]


@pytest.mark.parametrize("kind", tokenizer_kinds.KINDS)
def test_streamed_text_equals_the_tokenizers_library(tmp_path, kind):
    tokenizer = tokenizer_kinds.make(kind)
    vocabulary, end = tokenizer.get_vocab_size(), tokenizer.token_to_id("<|end|>")
    text = "a naïve  café, 12,345 <tool_call> 你好世界 🙂👩‍👩‍👧\n\tdon't   stop . Ψ"
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    for number in random_tokens(300, vocabulary).tolist():
        # With a stray fallback byte, the library would take back the characters before it.
        pair = (tokenizer.id_to_token(one) for one in (ids[-1], number))
        if number != end and not all(token.startswith("<0x") for token in pair):
            ids.append(number)
    prompt = tokenizer.encode("the").ids[: -1 if "bert" in kind else None]
    write_reciter(tmp_path, [0] * (len(prompt) - 1) + ids, vocabulary)
    tokenizer_kinds.save(kind, tmp_path)

    process = start("generate", tmp_path, "--prompt=the", "--max-tokens=1000")
    written = process.stdout.buffer.read()
    finish(process)
    before, whole = (
        tokenizer.decode(part, skip_special_tokens=False) for part in (prompt, prompt + ids)
    )
    assert written.decode() == "the" + whole.removeprefix(before) + "\n"


def test_a_run_recites_what_it_learned_and_stops_where_its_rows_end(new_run, tiny_config, tmp_path):
    answers = {"sky": " is blue", "tea": " — чай ☕"}
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in answers.items()]
    settings = {
        "data.train": tasks.write_rows(tmp_path / "rows.jsonl", rows),
        "data.tokenizer": "bytes",
        "data.eos": 256,
        "data.sequence-length": 24,
        "train.global-batch": 2,
        "train.steps": 60,
        "optimizer.lr": 0.01,
    }
    run = new_run(tiny_config("llama"), settings)
    run.train()
    weft("export", run.dir, tmp_path / "out")
    for model, prompt in [(run.dir, "sky"), (run.checkpoint(), "tea"), (tmp_path / "out", "sky")]:
        result = weft("generate", model, "--prompt", prompt)
        assert result.stdout == f"{prompt}{answers[prompt]}\n"
        assert "the end token" in result.stderr


@pytest.fixture
def base(words, tmp_path):
    """A model with the word tokenizer, which recites w100 to w119."""
    return shutil.copytree(
        words, write_reciter(tmp_path / "base", list(range(100, 120))), dirs_exist_ok=True
    )


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_an_export_has_the_end_tokens_that_still_hold(new_run, base, tmp_path):
    def exported(name, settings):
        rows = tasks.write_rows(tmp_path / "rows.jsonl", [{"text": "w5 w6 w7 " * 20}] * 8)
        common = {"data.train": rows, "data.sequence-length": 8, "train.steps": 2}
        run = new_run(base, common | settings)
        run.train({"run.stop-at": 1})
        assert "tokenising" not in run.train().stdout
        weft("export", run.dir, tmp_path / name)
        return json.loads((tmp_path / name / "generation_config.json").read_text())

    edit_json(base / "config.json", eos_token_id=3, bos_token_id=2)
    assert exported("created", {"data.eos": "w10"}) == {"eos_token_id": [3, 10], "bos_token_id": 2}
    asked = {"eos_token_id": [3, 110], "pad_token_id": 1, "top_k": 7}
    (base / "generation_config.json").write_text(json.dumps(asked))
    assert exported("added", {"data.eos": 10}) == asked | {"eos_token_id": [3, 110, 10]}
    assert exported("bytes", {"data.tokenizer": "bytes"}) == {"eos_token_id": 0, "top_k": 7}

    renamed = shutil.copytree(base, tmp_path / "renamed") / "tokenizer.json"
    renamed.write_text(renamed.read_text().replace('"w110"', '"other"'))
    assert exported("partly", {"data.tokenizer": renamed}) == asked | {"eos_token_id": 3}


def test_numbers_may_be_spelt_as_people_type_them(base):
    def text():
        return weft("generate", base, "--tokenizer", base, "--prompt=w9").stdout

    edit_json(base / "config.json", eos_token_id="104")
    assert text() == "w9 w101 w102 w103\n"
    (base / "generation_config.json").write_text('{"max_new_tokens": 2e0, "do_sample": "False"}')
    assert text() == "w9 w101 w102\n"


def test_a_note_counts_the_tokens_that_the_tokenizer_lacks(tmp_path):
    model = write_reciter(tmp_path, [98, 257, 258, 99])
    result = weft("generate", model, "--tokenizer=bytes", "--prompt=a")
    assert result.stdout == "abc\n"
    assert result.stderr.count("leaves out 2 tokens that the tokenizer lacks") == 1


def test_top_k_samples_though_the_model_asks_for_temperature_0(words, tmp_path):
    model = write_scripted_model(tmp_path, np.zeros((40, 8)), np.zeros((259, 8)))
    (model / "generation_config.json").write_text('{"do_sample": false, "temperature": 0.0}')
    assert len(set(new_ids(generate(model, words), words))) == 1
    assert len(set(new_ids(generate(model, words, "--top-k=20"), words))) > 5


def test_what_cannot_generate_is_refused(tiny_model, tiny_config, words, tmp_path):
    llama = tiny_model("llama")
    classifier = tiny_model("llama", architectures=("LlamaForSequenceClassification",))
    small, broken = (
        write_reciter(tmp_path / "a", [0] * 9, 20),
        write_reciter(tmp_path / "b", [0] * 9),
    )
    (broken / "generation_config.json").write_text('{"top_p": 7}')
    for model, options, phrase in [
        (tiny_config("llama"), [], "a config without weights"),
        (tiny_model("bert"), [], "it is an encoder"),
        (classifier, [], "it is a classifier"),
        (tiny_model("llama", architectures=("LlamaModel",)), [], "lacks lm_head.weight"),
        (small, [], "has the token 201, but the model has only 20"),
        (broken, [], "generation_config.json: top_p is 7"),
        (llama, ["--top-p=0"], "--top-p must be"),
        (llama, ["--temperature=-1"], "--temperature must be"),
        (llama, ["--temperature=0", "--top-k=3"], "Leave out --top-k"),
        (llama, ["--max-tokens=1e9"], "Lower --max-tokens"),
    ]:
        result = generate(model, words, *options, expect=2)
        assert phrase in result.stderr
        assert not result.stdout
    assert "--tokenizer" in weft("generate", llama, "--prompt=a", expect=2).stderr
    beyond = weft("generate", llama, "--prompt=a", "--tokenizer=bytes", "--eos=999", expect=2)
    assert "--eos is the token 999, but the model has only" in beyond.stderr
    invalid = os.fsdecode(b"--prompt=\xff")
    assert "UTF-8" in weft("generate", llama, "--tokenizer", words, invalid, expect=2).stderr


@pytest.mark.hub
def test_greedy_text_from_gpt2_equals_transformers():
    from harness import reference

    gpt2 = download("openai-community/gpt2", "generation_config.json")
    tokenizer = tasks.read_tokenizer(gpt2)
    prompt = "The café in Zürich is famous for"
    ids = tokenizer.encode(prompt).ids
    expected = tokenizer.decode(ids + greedy_ids(reference.load(gpt2), 24, ids))
    result = weft("generate", gpt2, "--prompt", prompt, "--max-tokens=24", "--precision=fp32")
    assert result.stdout == expected + "\n"
