"""Data sources through `weft train` and `weft eval`. tests/data looks at the samples themselves."""

import gzip
import json
import os
import shutil
import struct

import pytest

import tokenizer_kinds as kinds
from harness import assert_same_metrics, random_tokens, start, tasks, weft, write_megatron
from harness.models import VOCABULARY


def test_uint16_and_int32_give_one_loss(new_run, tiny_config, tmp_path):
    losses = []
    for dtype in ("uint16", "int32"):
        prefix = write_megatron(tmp_path / dtype, [random_tokens(999, VOCABULARY)], dtype)
        run = new_run(tiny_config("llama"), {"data.train": prefix, "data.shuffle": True})
        run.train()
        losses.append(run.column("loss"))
    assert losses[0] == losses[1]


@pytest.mark.parametrize("token_type", ["uint16", "uint32"])
def test_a_bare_token_file_is_read_with_its_type(new_run, tiny_config, tmp_path, token_type):
    ids = random_tokens(100, VOCABULARY)
    ids.astype(token_type).tofile(tmp_path / "bare.bin")
    run = new_run(tiny_config("llama"), {"data.valid": tmp_path / "bare.bin"})
    assert "data.token-type" in run.command("eval", expect=2).stderr
    expected = run.evaluate({"data.valid": write_megatron(tmp_path / "indexed", [ids])})
    bare = run.evaluate({"data.token-type": token_type})
    assert (bare["loss"], bare["tokens"]) == (expected["loss"], expected["tokens"])


def test_a_glob_recurses_and_leaves_out_the_validation_file(new_run, tiny_config, tmp_path):
    for name in ("a", "sub/b", "sub/deep/c", "sub/valid"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.txt").write_text("x" * 100)
    settings = {"data.train": tmp_path / "**/*.txt", "data.valid": tmp_path / "sub/valid.txt"}
    log = new_run(tiny_config("llama"), {**settings, "data.tokenizer": "bytes"}).train().stdout
    assert "302 tokens" in log
    assert f"left out of training, because data.valid has it: {tmp_path}/sub/valid.txt" in log


def test_eval_samples_come_from_every_source(new_run, tiny_config, tmp_path):
    """All samples of a source are alike, so any fair sample of them has the loss of the whole."""
    valid = [write_megatron(tmp_path / f"v{n}", [[n] * (64 * n + 1)]) for n in (1, 2)]
    settings = {"data.valid": valid, "train.eval-every": 1, "train.eval-samples": 3}
    run = new_run(tiny_config("llama"), settings)
    run.train()
    assert run.column("valid_loss") == [pytest.approx(run.evaluate()["loss"], abs=1e-5)]


def test_a_mixture_resumes_inside_its_second_epoch_on_other_ranks(new_run, tiny_config, tmp_path):
    for seed, size in enumerate((10, 6)):
        write_megatron(tmp_path / f"s{seed}", [random_tokens(16 * size + 1, VOCABULARY, seed)])
    settings = {
        "data.train": [f"3 {tmp_path}/s0", f"1 {tmp_path}/s1"],
        "data.shuffle": True,
        "train.steps": None,
        "train.epochs": 2,
    }
    unbroken, resumed = (new_run(tiny_config("llama"), settings) for _ in range(2))
    unbroken.train()
    resumed.train({"run.stop-at": 5})
    resumed.train(ranks=2)
    assert resumed.column("step") == list(range(1, 9))
    assert_same_metrics(resumed, unbroken)


def test_text_trains_as_its_token_file_does_and_is_tokenised_once(new_run, tiny_config, tmp_path):
    rows = "".join(json.dumps({"text": text}) + "\n" for text in kinds.SAMPLES[2:8])
    file = tmp_path / "rows.jsonl.gz"
    file.write_bytes(gzip.compress(rows.encode()))
    weft("tokenize", "--tokenizer", "bytes", "--append-eos", "--output", tmp_path / "ids", file)
    config = tiny_config("llama", vocab_size=256)
    tokens = new_run(config, {"data.train": tmp_path / "ids", "train.steps": 3})
    text = new_run(config, {"data.train": file, "data.tokenizer": "bytes", "train.steps": 3})
    tokens.train()
    assert text.train({"run.stop-at": 1}, ranks=2).output.count("tokenising") == 1
    assert "tokenising" not in text.train().output
    assert_same_metrics(text, tokens)


def test_the_models_config_names_the_end_token_that_its_tokenizer_does_not(
    new_run, tiny_config, tmp_path
):
    folder = tasks.write_word_tokenizer(tmp_path / "model")
    rows = tasks.write_rows(tmp_path / "rows.jsonl", [{"text": "w5 w6 w7"}] * 40)

    def run(eos_token_id, settings):
        config = shutil.copy(tiny_config("llama", eos_token_id=eos_token_id), folder)
        return new_run(config, {"data.train": rows, "train.steps": 2} | settings)

    # Token 50 is a plain word, so that id is of some other tokenizer.
    assert "Set data.eos" in run(50, {}).train(expect=2).output
    told = run(50, {"data.eos": 3})
    told.train()
    untold = run((50, 3), {})
    untold.train()
    assert_same_metrics(untold, told)


def test_refused_rows_leave_no_run_folder(new_run, tiny_config, tmp_path):
    (tmp_path / "chat.jsonl").write_text('{"text": "fine"}\n{"messages": []}\n')
    settings = {"data.train": tmp_path / "chat.jsonl", "data.tokenizer": "bytes"}
    run = new_run(tiny_config("llama"), settings)
    assert run.train(ranks=2, expect=2).output.count("chat.jsonl:2") == 1
    assert not run.dir.exists()


def test_five_billion_tokens_take_no_more_memory_or_work_than_a_few(new_run, tiny_config, tmp_path):
    def usage(sequences, length, settings):
        prefix = tmp_path / f"sparse{sequences}"
        index = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, sequences, 2)
        index += struct.pack(f"<{sequences}i", *[length] * sequences)
        index += struct.pack(f"<{sequences}q", *range(0, 2 * length * sequences, 2 * length))
        prefix.with_suffix(".idx").write_bytes(index + struct.pack("<2q", 0, sequences))
        with prefix.with_suffix(".bin").open("wb") as tokens:
            tokens.truncate(2 * length * sequences)
        run = new_run(tiny_config("llama"), {"data.train": prefix, "data.shuffle": True} | settings)
        with start("train", run.deck) as process:
            process.stdout.read()
            _, status, resources = os.wait4(process.pid, 0)
        assert status == 0
        return resources

    # A run that saves also hashes all of its tokens, so that case has fewer.
    for length, settings in [(10**9, {"checkpoint.every": "off"}), (10**7, {})]:
        small, large = usage(1, 1000, settings), usage(5, length, settings)
        assert large.ru_maxrss < small.ru_maxrss + 4096
        assert large.ru_minflt == pytest.approx(small.ru_minflt, abs=2000)
