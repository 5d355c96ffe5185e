"""train.micro-batch = auto, parallel.auto, and the machine files that `weft calibrate` writes."""

import json
import re

import pytest

from harness import SMOOTH_EPS, assert_same_training, is_cuda_build, weft

AUTO = {"train.micro-batch": "auto", "train.global-batch": 12, "optimizer.eps": SMOOTH_EPS}


def chosen(result):
    return re.search(r"^chose +(.*)", result.stdout, re.MULTILINE)[1].split()


def plan(run, ranks, *options, **launch):
    result = run.command("plan", {}, f"--ranks={ranks}", "--json", *options, **launch)
    return result.stderr if launch else result.last_json()


def test_the_micro_batch_is_the_fastest_that_fits_and_is_kept(new_run, tiny_config):
    run = new_run(tiny_config("llama"), {**AUTO, "train.steps": 3})
    gpu = "--gpu=h100" if is_cuda_build() else "--gpu=none"
    free = plan(run, 1, gpu)
    small = plan(run, 1, gpu, "--train.micro-batch=2")
    assert free["micro_batch"] > 2
    assert free["estimated"]["step_s"] < small["estimated"]["step_s"]

    tight = {"memory.limit": small["device_bytes"] + 8192}
    first = run.train({**tight, "run.stop-at": 1})
    assert chosen(first) == ["--train.micro-batch=2"]
    assert "micro-batch = auto" in (run.dir / "deck.ini").read_text()
    assert "chose --train.micro-batch=2" in (run.dir / "deck.ini").read_text()
    assert chosen(run.train({"run.stop-at": 2})) == ["--train.micro-batch=2"]
    assert chosen(run.train(ranks=2)) == [f"--train.micro-batch={plan(run, 2, gpu)['micro_batch']}"]
    assert (
        "a rank needs"
        in new_run(tiny_config("llama"), AUTO).train({"memory.limit": 1000}, expect=2).stderr
    )


@pytest.mark.nccl
def test_each_start_plans_its_own_layout(new_run, one_rank, tiny_config):
    model = tiny_config("qwen3_moe")
    settings = {**AUTO, "train.steps": 4}
    whole = one_rank(model, {**settings, "train.micro-batch": 1})
    run = new_run(model, {**settings, "parallel.auto": True, "parallel.pipeline": 1})
    # No rank has the memory for a whole model.
    limit = {"memory.limit": int(0.8 * whole.column("device_bytes")[0])}
    first = run.train({**limit, "run.stop-at": 2}, ranks=4)
    assert len(chosen(first)) > 1
    assert re.search(r"^speed .* of the plan's .*; waiting for", first.stdout, re.MULTILINE)
    assert run.column("device_bytes")[0] <= limit["memory.limit"]

    # The saved deck leaves open what the user's did, so it also runs on ranks that divide nothing.
    saved = (run.dir / "deck.ini").read_text()
    assert "\npipeline = 1" in saved
    assert "\ntensor =" not in saved
    weft("train", run.dir / "deck.ini", "--run.stop-at=4", "--memory.limit=1GiB", ranks=5)
    assert_same_training(run, whole)
    assert "chose " in run.command("verify", ranks=2).stdout


def test_a_key_of_an_unused_parallelism_gets_a_note_unless_a_start_may_use_it(new_run, tiny_config):
    keys = {"parallel.context-mode": "ring", "parallel.head-groups": 2, "parallel.tensor-parts": 2}
    run = new_run(tiny_config("llama"), keys)
    output = run.train({"run.stop-at": 1}).output
    assert set(re.findall(r"note: (parallel\.\S+) has no effect", output)) == set(keys)
    assert "note: parallel." not in run.train({"run.stop-at": 2, "parallel.auto": True}).output


@pytest.mark.nccl
def test_plans_and_runs_use_what_calibrate_measured(new_run, tiny_config):
    run = new_run(tiny_config("llama"))
    (run.folder / "disk").mkdir()
    result = weft("calibrate", "--dir=disk", ranks=3, cwd=run.folder)
    assert "all-to-all within a node" in result.stdout
    assert not list((run.folder / "disk").iterdir())
    file = run.folder / "machine.json"
    machine = json.loads(file.read_text())
    assert machine["ranks_per_node"] == len(machine["ranks"]) == 3
    assert min(*machine["node"].values(), *machine["disk"].values(), machine["gemm_flops"]) > 0

    rate = 1e4
    machine["node"] |= {"all_gather": rate, "reduce_scatter": rate}
    file.write_text(json.dumps(machine))
    planned = plan(run, 2, f"--machine={file}")
    sent = planned["stages"][0]["sent_bytes"]["node"]
    assert planned["estimated"]["step_s"] == pytest.approx(sent / rate, rel=0.15)
    assert planned == plan(run, 2, f"--parallel.machine={file}")
    assert plan(run, 2, f"--machine={file}", "--node-bandwidth=1GB")["estimated"]["step_s"] < 5
    speed = run.train({"parallel.machine": file}, ranks=2).stdout.split("the plan's")[1]
    assert float(speed.split()[2]) == pytest.approx(planned["estimated"]["tokens_per_s"], abs=0.5)

    for text, cause in [
        ("{}", "not a machine file"),
        (json.dumps(machine | {"gpu": 3}), "gpu must be one of"),
        (json.dumps(machine | {"node": {"all_gather": "fast"}}), "node/all_gather must be"),
    ]:
        file.write_text(text)
        assert cause in plan(run, 2, f"--machine={file}", expect=2)
    assert (
        "all_gather must be"
        in run.train({"parallel.machine": file, "run.dir": run.folder / "other"}, expect=2).stderr
    )
    assert not (run.folder / "other").exists()
    before = run.deck.read_text()
    assert "is not a machine file" in weft("calibrate", f"--output={run.deck}", expect=2).stderr
    assert run.deck.read_text() == before
