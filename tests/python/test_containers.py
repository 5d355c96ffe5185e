"""Rows in every container and folder, and the rows that hold several sequences."""

import csv
import gzip
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import transformers

import chats
from chats import refusal, samples, says
from harness import assert_same_metrics, random_tokens, weft, write_megatron
from harness.launch import EXECUTABLE
from harness.models import VOCABULARY
from harness.tasks import write_rows

TEXTS = ['one, "two"\nthree\\', "", "é😀\t日本語", "007", " NaN ", "x" * 70]


def write_stream(path, table):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


def write_csv(path, rows, **dialect):
    with path.open("w", newline="", encoding=dialect.pop("encoding", "utf-8")) as file:
        writer = csv.DictWriter(
            file, list(dict.fromkeys(k for row in rows for k in row)), **dialect
        )
        writer.writeheader()
        for row in rows:
            writer.writerow(
                {k: json.dumps(v) if isinstance(v, list) else v for k, v in row.items()}
            )


def write_containers(folder, rows):
    table = pa.Table.from_struct_array(pa.array(rows))
    folder.mkdir(exist_ok=True)
    write_rows(folder / "a.jsonl", rows)
    (folder / "b.json.gz").write_bytes(gzip.compress(json.dumps(rows, indent=2).encode()))
    pq.write_table(table, folder / "c.parquet", row_group_size=3, write_page_checksum=True)
    write_stream(folder / "d.arrow", table)
    pyarrow.feather.write_feather(table, folder / "e.arrow", chunksize=2)
    write_csv(folder / "f.csv", rows)
    write_csv(folder / "g.csv", rows, delimiter=";", encoding="utf-16")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def model(tiny_config, tmp_path_factory):
    return chats.write_chat_model(tmp_path_factory.mktemp("chat"), tiny_config)


@pytest.fixture(scope="module")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model.parent)


def test_every_container_gives_the_same_run(model, new_run, tmp_path):
    """A resume compares the tokens of the whole source, so it may change the container."""
    files = write_containers(tmp_path / "chats", [{"id": 7, **row} for row in chats.ROWS])
    settings = {"data.sequence-length": 256, "data.shuffle": True, "train.steps": len(files)}
    unbroken, changing = (new_run(model, {"data.train": files[0], **settings}) for _ in range(2))
    unbroken.train()
    for step, file in enumerate(files, 1):
        assert "tokenising" in changing.train({"data.train": file, "run.stop-at": step}).stdout
    assert_same_metrics(changing, unbroken)


def test_conversations_as_datasets_and_pandas_save_them(model, tmp_path):
    """Both write a list into CSV in Python's notation, and `datasets` leaves out its commas."""
    import datasets
    import pandas as pd

    turns = [says("it's", 'a "b"\n} {', system="\\"), says("} {", "é")]
    rows = [{"prompt": messages[:-1], "completion": messages[-1:]} for messages in turns]
    expected = samples(model, write_rows(tmp_path / "rows.jsonl", rows), count=2)
    dataset, frame = datasets.Dataset.from_list(rows), pd.DataFrame(rows)
    for name, save in {
        "folder": dataset.save_to_disk,
        "a.parquet": dataset.to_parquet,
        "a.csv": dataset.to_csv,
        "b.csv": frame.to_csv,
    }.items():
        save(tmp_path / name)
        assert samples(model, tmp_path / name, count=2) == expected
    frame.to_json(tmp_path / "columns.json")
    assert 'orient="records"' in refusal(model, tmp_path / "columns.json")


def test_tokenize_reads_a_field_of_every_container_in_parts(tmp_path):
    rows = [{"id": n, "content": text} for n, text in enumerate(TEXTS)]
    files = write_containers(tmp_path / "texts", rows)
    command = ["tokenize", "--tokenizer=bytes", "--append-eos", *files]
    for part in range(3):
        weft(
            *command, "--field=text=content", f"--part={part}/3", "--output", tmp_path / f"p{part}"
        )
    parts = [np.fromfile(tmp_path / f"p{part}.bin", np.uint16).tolist() for part in range(3)]
    once = list("".join(text + "\0" for text in TEXTS).encode())
    assert parts == [once * 2, once * 2, once * 3]
    for option, cause in [
        ("--part=3/3", "from 0"),
        ("--part=0/8", "7 files"),
        ("--part=1/7", '"id"'),
    ]:
        assert cause in weft(*command, option, "--output", tmp_path / "no", expect=2).stderr


def test_a_missing_field_lists_those_of_the_file(model, tokenizer, tmp_path):
    rows = [{"question": "Q:", "answer": " yes", "text": "other"}] * 2
    fields = {"data.field": ["prompt=question", "completion=answer"]}
    ids = tokenizer.encode("Q:") + tokenizer.encode(" yes<|end|>", add_special_tokens=False)
    for file in write_containers(tmp_path / "both", rows)[2::3]:
        assert samples(model, file, fields, count=1)[0]["ids"] == ids
    assert "text=typo" in refusal(
        model, file, {"data.field": "text=typo", "data.sequence-length": 2}
    )
    for file in write_containers(tmp_path / "none", [{"question": "a", "answer": "b"}]):
        message = refusal(model, file)
        assert '"question", "answer"' in message
        assert "data.field" in message


def test_a_cut_or_damaged_file_is_named_and_leaves_nothing(model, tmp_path):
    rows = [{"id": n, "text": f'"{n}" of many, ' * 9} for n in range(40)]
    for file in write_containers(tmp_path / "rows", rows):
        whole = file.read_bytes()
        # A stream without its last 8 bytes, which mark its end, has only whole batches.
        spoilt = [whole[: len(whole) // 2 + 20], whole[:-8]]
        if file.suffix in (".parquet", ".gz"):
            spoilt.append(whole[:200] + bytes(40) + whole[240:])
        if file.name in ("a.jsonl", "d.arrow", "f.csv"):
            spoilt.append(whole.replace(b"of many", b"of\xffmany", 1))
        for content in spoilt:
            file.write_bytes(content)
            assert file.name in refusal(model, file)
            assert not (file.parent / "runs").exists()
    (tmp_path / "cut.json").write_text(json.dumps(rows)[:-1])
    assert "cut.json is cut off" in refusal(model, tmp_path / "cut.json")


def test_a_build_without_arrow_says_so(tmp_path):
    alone = shutil.copy(EXECUTABLE, tmp_path)
    write_csv(tmp_path / "a.csv", [{"text": "a"}])
    arguments = ["tokenize", "--tokenizer=bytes", "--output=out", "a.csv"]
    assert "Apache Arrow" in weft(*arguments, program=alone, cwd=tmp_path, expect=2).stderr


@pytest.mark.parametrize(
    ("train", "valid", "others"),
    [
        ("data/train-00000-of-00001-9f3a.parquet", "data/test-00000-of-00001.parquet", ["LICENSE"]),
        ("train.jsonl", "dev.jsonl", ["README.md", "test.jsonl", "load.py"]),
        (
            "train/data-00000-of-00001.arrow",
            "validation/data-00000-of-00001.arrow",
            [
                "dataset_dict.json",
                "train/state.json",
                "train/dataset_info.json",
                "train/cache-1.arrow",
            ],
        ),
    ],
)
def test_a_published_folder_gives_each_key_its_split(
    train, valid, others, model, tokenizer, tmp_path
):
    folder = tmp_path / "set"
    for name in (train, valid, *others):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("no data")
    for name in (train, valid):
        rows = [{"prompt": name, "completion": "b"}]
        source = next(
            f for f in write_containers(tmp_path / "all", rows) if name.endswith(f.suffix)
        )
        shutil.copy(source, folder / name)
    for name, flags in [(train, []), (valid, ["--valid"])]:
        shown = samples(model, folder, {"data.valid": folder}, *flags, count=2)
        assert {tokenizer.decode(sample["ids"]) for sample in shown} == {f"<s>{name}b<|end|>"}
    (folder / "socratic").mkdir()
    shutil.copy(folder / train, folder / "socratic/train.parquet")
    assert "several subsets" in refusal(model, folder)


def test_numpy_token_files(tiny_config, tmp_path):
    config, ids = tiny_config("llama"), random_tokens(60, VOCABULARY)
    short = {"data.sequence-length": 8}
    expected = samples(config, write_megatron(tmp_path / "indexed", [ids]), short)
    assert expected[1] == {"ids": list(ids[8:17]), "scored": [0] + [1] * 8}
    file = tmp_path / "ids.npy"
    for array in (ids.astype("uint16"), ids.astype("int64").reshape(6, 10)):
        np.save(file, array)
        assert samples(config, file, short) == expected
    file.write_bytes(file.read_bytes()[:-8])
    assert "ids.npy is cut off" in refusal(config, file, short)
    np.save(file, ids.astype("float32"))
    assert "integers" in refusal(config, file, short)
    ids.astype("uint32").tofile(file)
    assert samples(config, file, {**short, "data.token-type": "uint32"}) == expected


def test_held_out_rows_are_validated_on_and_never_trained_on(model, new_run, tokenizer, tmp_path):
    rows = write_rows(
        tmp_path / "a.jsonl", [{"prompt": f"{n}", "completion": ""} for n in range(23)]
    )
    settings = {"data.valid-fraction": 0.2, "data.shuffle": True}

    def prompts(*flags, **more):
        shown = samples(model, rows, settings | more, *flags, count=36)
        return [int(tokenizer.decode(sample["ids"][1:-1])) for sample in shown]

    held_out = prompts("--valid")
    assert len(held_out) == 5
    assert sorted([*prompts(**{"train.seed": 5}), *held_out * 2]) == sorted([*range(23)] * 2)

    run = new_run(model, {"data.train": rows, "train.eval-every": 1, **settings})
    run.train()
    alone = write_rows(
        tmp_path / "b.jsonl", [{"prompt": f"{n}", "completion": ""} for n in held_out]
    )
    loss = run.evaluate({"data.valid": alone, "data.valid-fraction": 0})["loss"]
    assert (
        run.column("valid_loss") == [pytest.approx(loss)] == [pytest.approx(run.evaluate()["loss"])]
    )


def test_choices_are_tokenised_as_continuations(model, tokenizer, tmp_path):
    item = {"prompt": "The answer is\n", "choices": ["the end", "é"]}
    arc = item | {"choices": {"text": item["choices"], "label": ["1", "2"]}}
    rows = [item | {"label": label} for label in (1, "1", "B", "é")] + [arc | {"label": "2"}]
    file = write_rows(tmp_path / "a.jsonl", rows)
    context = tokenizer.encode("The answer is")
    first, second = (tokenizer.encode(f"The answer is\n {choice}") for choice in item["choices"])
    expected = {
        "ids": first + second,
        "scored": [int(n >= len(context)) for ids in (first, second) for n in range(len(ids))],
        "starts": [0, len(first)],
        "label": 1,
    }
    assert samples(model, file, {"data.valid": file}, "--valid") == [expected] * 5
    assert "data.valid" in refusal(model, file)


def test_pairs_are_tokenised_as_trl_does(model, tokenizer, tmp_path):
    def pair(prompt, chosen, rejected):
        start = min(
            next(
                (n for n, (a, b) in enumerate(zip(prompt, ids, strict=False)) if a != b),
                len(prompt),
            )
            for ids in (chosen, rejected)
        )
        scored = [int(n >= start) for ids in (chosen, rejected) for n in range(len(ids))]
        return {"ids": chosen + rejected, "scored": scored, "starts": [0, len(chosen)]}

    task = {"model.task": "preference"}
    rows = [{"prompt": "Say ", "chosen": "the word", "rejected": "no<|end|>"}]
    rows += [{"chosen": "Say the word", "rejected": "Say no"}]
    sides = [tokenizer.encode(f"Say {answer}<|end|>") for answer in ("the word", "no")]
    file = write_rows(tmp_path / "a.jsonl", rows)
    expected = [pair(tokenizer.encode(prompt), *sides) for prompt in ("Say ", "Say")]
    assert samples(model, file, task, count=2) == expected
    assert "model.task=preference" in refusal(model, file)

    good, bad = says("Hi", "Hello"), says("Hi", "Go away")
    rows = [{"prompt": good[:1], "chosen": good[1:], "rejected": bad[1:]}]
    rows += [{"prompt": "Hi", "chosen": good, "rejected": bad, "messages": good}]
    prompt = tokenizer.apply_chat_template(good[:1], add_generation_prompt=True)["input_ids"]
    sides = [tokenizer.apply_chat_template(turns)["input_ids"] for turns in (good, bad)]
    assert samples(model, write_rows(file, rows), task, count=2) == [pair(prompt, *sides)] * 2


def test_ranks_share_one_large_file_of_each_container(new_run, tiny_config, tmp_path):
    """A wide column that is not used makes files of two pieces that are quick to tokenise."""
    noise = np.random.default_rng(0)
    rows = [{"prompt": f"{n}", "completion": "a", "z": noise.bytes(5000).hex()} for n in range(900)]
    table = pa.Table.from_pylist(rows)
    files = [write_rows(tmp_path / "a.jsonl", rows)]
    files += [tmp_path / name for name in ("b.parquet", "c.arrow", "d.csv")]
    pq.write_table(table, files[1], row_group_size=400, compression="none")
    write_stream(files[2], table)
    write_csv(files[3], rows)
    settings = {"data.train": files, "data.tokenizer": "bytes"}
    run = new_run(tiny_config("llama", vocab_size=256), settings)
    run.train(ranks=2)
    caches = [file.read_bytes() for file in (run.dir / "cache").iterdir()]
    assert len(caches) == len(files)
    assert len(set(caches)) == 1
    assert (
        run.command("show-data", {"data.train": files[1]}, "--samples=900").stdout.count("899⟦a")
        == 1
    )
