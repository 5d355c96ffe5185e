"""The README's commands, the example decks and the quick start all run."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import chats
from harness import REPOSITORY, tasks, weft
from harness.launch import EXECUTABLE, environment


def test_the_commands_of_the_readme_run(new_run, tiny_config, tmp_path):
    source = new_run(tiny_config("gpt2"), {"data.tokenizer": "bytes"})
    source.train()
    weft("export", source.dir, tmp_path / "gpt2")
    readme = (REPOSITORY / "README.md").read_text()
    deck, commands = re.search(r"```ini\n(.*?)```\s+```sh\n(.*?)```", readme, re.DOTALL).groups()
    (tmp_path / "my.ini").write_text(re.sub(r"steps = \d+", "steps = 2", deck))
    for text in ("notes/a.txt", "held-out.txt"):
        (tmp_path / text).parent.mkdir(exist_ok=True)
        (tmp_path / text).write_text(readme * 3)
    (tmp_path / "build/cpu").mkdir(parents=True)
    (tmp_path / "build/cpu/bin").symlink_to(EXECUTABLE.parent)
    subprocess.run(
        ["bash", "-ec", commands], cwd=tmp_path, env=environment(), check=True, timeout=120
    )
    assert (tmp_path / "report.html").exists()
    assert (tmp_path / "my-model/model.safetensors").exists()


@pytest.mark.parametrize("deck", sorted((REPOSITORY / "input").glob("*.ini")), ids=lambda p: p.stem)
def test_each_example_deck_trains_when_shrunk(deck, tokens, tiny_config, tmp_path):
    llama = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    llama |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 264}
    if deck.stem == "deepseek-v3":
        llama |= {"num_key_value_heads": 4, "first_k_dense_replace": 1}
        llama |= {"n_routed_experts": 16, "moe_intermediate_size": 16}
    shape = {"n_embd": 24, "n_layer": 1} if "gpt2" in deck.stem else llama
    small = (
        "--data.valid= --data.sequence-length=16 --train.global-batch=2 --train.micro-batch=1 "
        "--parallel.tensor=1 --parallel.pipeline=1 --parallel.virtual-stages=1 --run.stop-at=1"
    )
    overrides = [f"--model.set={key}={value}" for key, value in shape.items()]
    overrides.append("--parallel.expert=1")
    if "moe" in deck.stem:
        overrides.append("--model.set=moe_intermediate_size=8")
    if deck.stem == "gpt-oss-20b":
        overrides.append("--model.set=pad_token_id=null")
    if deck.stem == "upcycled":
        dense = REPOSITORY / "input/quickstart.ini"
        weft("train", dense, f"--data.train={tokens}", *small.split(), *overrides, cwd=tmp_path)
        weft("upcycle", "runs/quickstart", "moe", "--experts=4", "--top-k=2", cwd=tmp_path)
        overrides = ["--parallel.expert=1", "--model.path=moe", "--data.continue-from=moe"]
    if deck.stem.endswith(("lora", "dpo")):
        overrides = [f"--model.path={tiny_config('llama')}", "--data.tokenizer=bytes"]
    if deck.stem.endswith("dpo"):
        tokens = tmp_path / "pairs.jsonl"
        tokens.write_text('{"prompt": "2+2=", "chosen": "4", "rejected": "five"}\n' * 2)
    if deck.stem == "chat":
        overrides = [f"--model.path={chats.write_chat_model(tmp_path / 'model', tiny_config)}"]
        tokens = tasks.write_rows(tmp_path / "rows.jsonl", chats.ROWS[:1] * 4)
        overrides.append("--data.score=all")
    if "bert" in deck.stem:
        overrides = [f"--model.path={tiny_config('bert')}", "--data.tokenizer=bytes"]
        tokens = tmp_path / "rows.jsonl"
        tokens.write_text('{"text": "good", "label": "positive"}\n{"text": "bad", "label": 0}\n')
    weft("train", deck, f"--data.train={tokens}", *small.split(), *overrides, cwd=tmp_path)
    assert (tmp_path / "runs" / deck.stem / "checkpoints/step-00000001").is_dir()


@pytest.mark.skipif(
    not Path("/usr/share/games/fortunes").is_dir(), reason="needs Debian's fortunes"
)
def test_the_quick_start_learns(tmp_path):
    shutil.copytree(REPOSITORY / "input", tmp_path / "input")
    subprocess.run([REPOSITORY / "scripts/quickstart-text", tmp_path / "build/text"], check=True)
    weft("train", "input/quickstart.ini", "--run.stop-at=100", ranks=2, cwd=tmp_path)
    lines = (tmp_path / "runs/quickstart/metrics.jsonl").read_text().splitlines()
    assert json.loads(lines[0])["loss"] > 5
    # Knowing only how common each byte is would give 3.2.
    assert json.loads(lines[-1])["valid_loss"] < 2.9
