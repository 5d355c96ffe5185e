"""Where `weft generate` stops, what it takes from a model's files, and what it refuses."""

import json
import os
import shutil

import numpy as np
import pytest

from generating import PROMPT, generate, new_ids, write_reciter, write_scripted_model
from harness import tasks, weft


@pytest.fixture
def base(words, tmp_path):
    """A model with the word tokenizer, which recites w100 to w119."""
    return shutil.copytree(
        words, write_reciter(tmp_path / "base", list(range(100, 120))), dirs_exist_ok=True
    )


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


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
