"""Preference pairs, and the reference for DPO: TRL."""

import copy
import json
import random
from pathlib import Path
from typing import Any

from harness.compare import SMOOTH_EPS

Pairs = list[dict[str, str]]

BETA, RATE, LENGTH = 0.3, 0.002, 32
DPO = {
    "model.task": "preference",
    "preference.beta": BETA,
    "data.sequence-length": LENGTH,
    "train.global-batch": 6,
    "train.steps": 2,
    "optimizer.lr": RATE,
    "optimizer.beta1": 0,  # The first moment is then the last gradient.
    "optimizer.eps": SMOOTH_EPS,
    "optimizer.weight-decay": 0,
    "optimizer.clip-norm": 0,
}


def write_pairs(path: Path, count: int, seed: int = 0, fill_packs: bool = False) -> Pairs:
    """With `fill_packs`, the first pair has the full length, and the others nearly."""
    rng = random.Random(seed)

    def words(most: int, least: int = 1) -> str:
        return "".join(f" w{rng.randrange(5, 200)}" for _ in range(rng.randint(least, most)))

    pairs = [
        {"prompt": words(6).strip(), "chosen": words(14), "rejected": words(9)}
        for _ in range(count)
    ]
    for index, pair in enumerate(pairs if fill_packs else []):
        room = LENGTH - len(pair["prompt"].split()) - 1  # Each completion gets an end token.
        pair |= {side: words(room, room - min(index, 5)) for side in ("chosen", "rejected")}
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return pairs


def write_pair_tokenizer(folder: Path) -> Path:
    import tokenizers
    import transformers

    vocabulary = {"<unk>": 0, "<end>": 1, "<pad>": 2} | {f"w{i}": i for i in range(3, 200)}
    model = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="<unk>"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    model.decoder = tokenizers.decoders.WordPiece()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, eos_token="<end>", pad_token="<pad>"
    ).save_pretrained(folder)
    return folder


def two_steps_of_trl(
    model: Any, pairs: Pairs, tokenizer: Path, folder: Path
) -> dict[str, list[float]]:
    """Returns each step's metrics, and leaves the second step's gradients in the model."""
    import datasets
    import torch
    import transformers
    import trl

    arguments = trl.DPOConfig(
        output_dir=str(folder),
        beta=BETA,
        per_device_train_batch_size=len(pairs),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        router_aux_loss_coef=0.0,  # TRL would add transformers' balance loss, which is not weft's.
        report_to=[],
    )
    trainer = trl.DPOTrainer(
        model,
        # TRL keeps a copy of an adapter by itself.
        ref_model=None if hasattr(model, "peft_config") else copy.deepcopy(model),
        args=arguments,
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=transformers.AutoTokenizer.from_pretrained(tokenizer),
    )
    batch = next(iter(trainer.get_train_dataloader()))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, (0.0, 0.95), SMOOTH_EPS, weight_decay=0)
    model.train()
    losses = []
    for _ in range(2):
        optimizer.zero_grad()
        loss = trainer.compute_loss(model, batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    logged = trainer._metrics["train"]
    return {
        "loss": losses,
        "reward_margin": logged["rewards/margins"],
        "reward_accuracy": logged["rewards/accuracies"],
    }
