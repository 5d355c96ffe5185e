"""DPO against TRL, and the keeping of the reference's scores."""

import copy
import json
import math
import random
import shutil

import pytest

from harness import SMOOTH_EPS, assert_identical, assert_tensors_close, weft
from harness.models import write_model

BETA, RATE = 0.3, 0.002
DPO = {
    "model.task": "preference",
    "preference.beta": BETA,
    "data.sequence-length": 32,
    "train.global-batch": 6,
    "train.steps": 2,
    "optimizer.lr": RATE,
    "optimizer.beta1": 0,  # The first moment is then the last gradient.
    "optimizer.eps": SMOOTH_EPS,
    "optimizer.weight-decay": 0,
    "optimizer.clip-norm": 0,
}


def write_pairs(path, count, seed=0):
    rng = random.Random(seed)

    def words(most):
        return "".join(f" w{rng.randrange(5, 200)}" for _ in range(rng.randint(1, most)))

    pairs = [
        {"prompt": words(6).strip(), "chosen": words(14), "rejected": words(9)}
        for _ in range(count)
    ]
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return pairs


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    import tokenizers
    import transformers

    vocabulary = {"<unk>": 0, "<end>": 1, "<pad>": 2} | {f"w{i}": i for i in range(3, 200)}
    model = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="<unk>"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    model.decoder = tokenizers.decoders.WordPiece()
    folder = tmp_path_factory.mktemp("pair-words")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, eos_token="<end>", pad_token="<pad>"
    ).save_pretrained(folder)
    return folder


def two_steps_of_trl(model, pairs, tokenizer, folder):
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
    return losses, logged["rewards/margins"], logged["rewards/accuracies"]


@pytest.mark.parametrize(
    ("family", "has_adapter", "layouts"),
    [
        (
            "llama",
            False,
            [({}, 1), ({"parallel.context": 2, "parallel.pipeline": 2, "train.micro-batch": 4}, 4)],
        ),
        ("gpt2", True, [({"parallel.tensor": 2, "memory.zero": 3, "memory.recompute": "full"}, 4)]),
        ("deepseek", True, [({"parallel.expert": 2, "moe.balance-loss": 0}, 2)]),
    ],
)
def test_loss_rewards_and_gradients_equal_trl(
    new_run, tiny_model, tokenizer, tmp_path, family, has_adapter, layouts
):
    pytest.importorskip("trl")
    from harness import adapters, experts

    start = base = tiny_model(family, **({"resid_pdrop": 0.2} if family == "gpt2" else {}))
    settings = {**DPO, "data.train": tmp_path / "pairs.jsonl", "data.tokenizer": tokenizer}
    if has_adapter:
        start = adapters.write_adapter(tmp_path / "adapter", base)
        settings["lora.rank"] = adapters.RANK
    model = adapters.load(start, base) if has_adapter else experts.load(base)
    pairs = write_pairs(tmp_path / "pairs.jsonl", 6)
    losses, margins, accuracies = two_steps_of_trl(model, pairs, tokenizer, tmp_path / "trl")
    assert abs(losses[1] - losses[0]) > 0.01

    for layout, ranks in layouts:
        run = new_run(start, settings)
        run.train(layout, ranks=ranks)
        assert run.column("loss") == pytest.approx(losses, abs=1e-5)
        assert run.column("reward_margin") == pytest.approx(margins, abs=1e-5)
        assert run.column("reward_accuracy") == pytest.approx(accuracies)
        assert_tensors_close(run.tensors("optimizer/exp_avg"), adapters.gradients(model))


@pytest.mark.nccl
def test_the_reference_outlives_the_starting_model(new_run, tokenizer, tmp_path):
    base = write_model(tmp_path / "base", "llama")
    write_pairs(tmp_path / "pairs.jsonl", 40)
    write_pairs(tmp_path / "valid.jsonl", 5, seed=1)
    settings = {**DPO, "data.train": tmp_path / "pairs.jsonl", "data.tokenizer": tokenizer}
    settings |= {"data.valid": tmp_path / "valid.jsonl", "train.eval-every": 1}
    settings |= {"data.shuffle": True, "train.steps": 4, "train.deterministic": True}
    whole, broken = new_run(base, settings), new_run(base, settings)
    whole.train({"train.steps": 5})
    assert whole.column("loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert "scoring" in broken.train({"run.stop-at": 1}).stdout

    # A job that is killed before its first checkpoint has lost only the record that it was writing.
    shutil.rmtree(broken.dir / "checkpoints")
    journal = broken.dir / "reference-scores.bin"
    with journal.open("ab") as file:
        file.write(b"cut off")
    assert "scoring" not in broken.train({"run.stop-at": 2}).stdout

    journal.unlink()
    hidden = base.rename(tmp_path / "hidden")
    assert "scoring" not in broken.train().stdout
    assert broken.column("loss") == whole.column("loss")[:4]
    score = broken.evaluate()
    assert score["reward_margin"] == pytest.approx(
        broken.column("valid_reward_margin")[-1], abs=1e-5
    )

    longer = {"train.steps": 5, "run.allow-change": "train.steps"}
    assert "no reference score" in broken.train(longer, expect=2).stderr
    hidden.rename(base)
    assert "scoring" in broken.train(longer).stdout
    assert_identical(broken.tensors(), whole.tensors())

    weft("export", broken.dir, tmp_path / "tuned")
    exported = broken.evaluate({}, "--model", tmp_path / "tuned", ranks=2)
    assert exported["loss"] == pytest.approx(whole.column("valid_loss")[-1], abs=1e-5)


def test_dpo_goes_on_with_the_adapter_of_a_tuned_run(new_run, tiny_model, tokenizer, tmp_path):
    tuned = new_run(tiny_model("llama"), {"lora.rank": 2, "train.steps": 2, "optimizer.lr": 0.05})
    tuned.train()
    write_pairs(tmp_path / "pairs.jsonl", 6)
    settings = {**DPO, "data.train": tmp_path / "pairs.jsonl", "data.tokenizer": tokenizer}
    run = new_run(tuned.dir, {**settings, "lora.rank": 2, "optimizer.lr": 0})
    run.train()
    assert_identical(run.tensors(), tuned.tensors())
    (frozen,) = tuned.checkpoint().glob("frozen-*")
    assert (run.checkpoint() / frozen.name).samefile(frozen)
    branch = new_run(tuned.dir, {**settings, "lora.rank": 2, "run.from": tuned.dir})
    assert "model.path" in branch.train(expect=2).stderr
