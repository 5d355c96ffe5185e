"""The blocks of docs/tutorial.md run as they stand, on a tiny model."""

import json
import os
import re
import shutil
import subprocess

import transformers

import chats
from harness import REPOSITORY
from harness.launch import EXECUTABLE, TIMEOUT_S, environment
from harness.models import load_strictly


def blocks(language):
    page = (REPOSITORY / "docs/tutorial.md").read_text()
    return "".join(re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL))


def test_the_tutorial_trains_scores_and_exports(tiny_config, tiny_model, tmp_path):
    base = chats.write_chat_model(tmp_path / "base", tiny_config, kind="smollm2").parent
    size = json.loads((base / "config.json").read_text())["vocab_size"]
    model = tiny_model("llama", vocab_size=size, max_position_embeddings=128)
    shutil.copytree(model, base, dirs_exist_ok=True)
    (tmp_path / "tickets.ini").write_text(blocks("ini"))
    result = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", blocks("sh")],
        cwd=tmp_path,
        env={**environment(), "PATH": f"{EXECUTABLE.parent}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=TIMEOUT_S,
    )
    assert result.returncode == 0, result.stdout + result.stderr

    before, after = map(json.loads, re.findall(r'^\{"model".*', result.stdout, re.MULTILINE))
    assert after["loss"] < before["loss"]
    assert "resume  after step 5" in result.stdout
    assert "tickets" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "runs/text/checkpoints/step-00000002").is_dir()
    tuned = load_strictly(tmp_path / "tuned")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")
    assert re.search(r"assistant\n⟦It is filed under W-\d+\.<\|im_end\|>⟧", result.stdout)
    question = chats.says("Where is ticket 731?")
    prompt = exported.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    ids = tuned.generate(**prompt, max_new_tokens=4, do_sample=False)[0, -4:]
    answer = exported.decode(ids).rstrip("\ufffd")
    assert answer.strip()
    assert f"\n{answer}" in result.stdout
