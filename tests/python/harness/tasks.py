"""Data for the masked and classify tasks, and transformers' view of the same batches."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from harness.models import VOCABULARY, load_strictly
from harness.runs import Tensors

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
CLASSES = ["no", "maybe", "yes"]
IGNORED = -100  # The label of a position that is not scored.
Row = dict[str, Any]
Inputs = dict[str, Any]  # A model's keyword arguments, as lists or arrays.


def write_word_tokenizer(folder: Path) -> Path:
    """BERT's template over the words w5, w6 and so on, each with the id that it spells."""
    words = [*SPECIALS, *(f"w{number}" for number in range(len(SPECIALS), VOCABULARY))]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    )
    tokenizer.add_special_tokens(SPECIALS)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def labelled_rows(count: int, classes: int = len(CLASSES)) -> list[Row]:
    """Texts of 1 to 11 random words. Every other row has a second text."""
    random = np.random.default_rng(1)

    def text() -> str:
        ids = random.integers(len(SPECIALS), VOCABULARY, random.integers(1, 12))
        return " ".join(f"w{number}" for number in ids)

    rows: list[Row] = [
        {"text": text(), "label": int(random.integers(classes))} for _ in range(count)
    ]
    for row in rows[1::2]:
        row["text_pair"] = text()
    return rows


def write_rows(path: Path, rows: list[Row]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_tokenizer(folder: Path) -> Tokenizer:
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def classified_batch(folder: Path, rows: list[Row], length: int) -> Inputs:
    """The rows as the tokenizers library truncates and pads them."""
    tokenizer = read_tokenizer(folder)
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length)
    encoded = [tokenizer.encode(row["text"], row.get("text_pair")) for row in rows]
    return {
        "input_ids": [one.ids for one in encoded],
        "attention_mask": [one.attention_mask for one in encoded],
        "token_type_ids": [one.type_ids for one in encoded],
        "labels": [row["label"] for row in rows],
    }


def masked_batch(
    folder: Path, stream: Any, samples: range, length: int, rate: float, training: bool
) -> Inputs:
    """Those samples of the stream, masked by BERT's recipe with the draws of train.seed = 0."""
    ids = np.zeros((len(samples), length), np.int64)
    labels, seen = np.full_like(ids, IGNORED), np.zeros_like(ids)
    tokenizer = read_tokenizer(folder)
    specials, mask = tokenizer.get_added_tokens_decoder(), tokenizer.token_to_id("[MASK]")
    assert mask is not None
    key = np.array([0, 2 if training else 3], np.uint64)
    for row, sample in enumerate(samples):
        for position, token in enumerate(stream[sample * length :][:length]):
            ids[row, position], seen[row, position] = token, 1
            # numpy steps the counter before it draws.
            counter = position + (sample << 64) + (len(stream) << 128) - 1
            pick, kind, other = map(int, np.random.Philox(counter=counter, key=key).random_raw(3))
            if token in specials or (pick >> 11) / 2**53 >= rate:
                continue
            labels[row, position] = token
            ids[row, position] = [*[mask] * 8, other % tokenizer.get_vocab_size(), token][kind % 10]
    return {"input_ids": ids, "attention_mask": seen, "labels": labels}


def load(folder: Path) -> Any:
    return load_strictly(folder, dtype="float32")


def forward(model: Any, inputs: Inputs) -> Any:
    import torch

    if model.config.model_type != "bert":
        inputs = {name: value for name, value in inputs.items() if name != "token_type_ids"}
    return model(**{name: torch.tensor(value) for name, value in inputs.items()})


def loss_and_gradients(folder: Path, inputs: Inputs) -> tuple[float, Tensors]:
    model = load(folder)
    loss = forward(model, inputs).loss
    loss.backward()
    return loss.item(), {name: tensor.grad.numpy() for name, tensor in model.named_parameters()}
