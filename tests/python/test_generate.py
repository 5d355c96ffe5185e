"""`weft generate` against transformers and the tokenizers library."""

import json

import numpy as np
import pytest

import tokenizer_kinds
from generating import NO_END, PROMPT, generate, new_ids, write_reciter, write_scripted_model
from harness import finish, random_tokens, start, tasks, weft
from harness.hub import download
from harness.models import write_model

WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


def greedy_ids(model, count, prompt=PROMPT, **options):
    import torch

    inputs = torch.tensor([prompt])
    seen = torch.ones_like(inputs)
    out = model.generate(
        inputs, attention_mask=seen, max_new_tokens=count, do_sample=False, **options
    )
    return out[0, len(prompt) :].tolist()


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

    # With the usual small weights, the likeliest token would hardly depend on the earlier ones.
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

    model = reference.load(write_model(tmp_path, "gpt2", **NO_END))
    asked = {"repetition_penalty": 1.3, "max_new_tokens": 30, "num_beams": 2, "min_length": 0}
    (tmp_path / "generation_config.json").write_text(json.dumps(asked))
    result = generate(tmp_path, words, "--precision=fp32")
    assert new_ids(result, words) == greedy_ids(model, 30, repetition_penalty=1.3)
    assert new_ids(result, words) != greedy_ids(model, 30)
    assert "ignores num_beams of generation_config.json" in result.stderr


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

    (tmp_path / "generation_config.json").write_text(json.dumps(asked | {"min_p": 0.45}))
    kept = transformers.MinPLogitsWarper(0.45)(None, scores)[0].isfinite().nonzero().flatten()
    assert set(ids) > set(sample("--top-p=0.8")) == set(kept.tolist())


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
