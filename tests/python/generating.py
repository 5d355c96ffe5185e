"""Runs `weft generate` on ids, and writes models whose every answer is known."""

import numpy as np
from safetensors.numpy import save_file

from harness import tasks, weft
from harness.models import write_config

PROMPT = [2, 17, 201, 45, 45, 130, 9, 88]  # It starts with the BOS that the tokenizer adds.
NO_END = {"eos_token_id": None, "bos_token_id": None}


def spell(ids):
    return " ".join(tasks.SPECIALS[n] if n < len(tasks.SPECIALS) else f"w{n}" for n in ids)


def generate(model, words, *options, prompt=PROMPT, **launch):
    return weft(
        "generate", model, "--tokenizer", words, "--prompt", spell(prompt[1:]), *options, **launch
    )


def new_ids(result, words, prompt=PROMPT):
    tokenizer = tasks.read_tokenizer(words)
    return [tokenizer.token_to_id(word) for word in result.stdout.split()][len(prompt) - 1 :]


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
