"""`weft plan`, as a user meets it. test_layout_sweep.py compares its memory with real runs."""

import json
import re
import shutil

import pytest

from harness import REPOSITORY, is_cuda_build, weft

INPUT = REPOSITORY / "input"
WORKLOADS = REPOSITORY / "benchmarks/workloads"
GIB = 2**30


def plan(deck, ranks, *options, **launch):
    return weft("plan", deck, f"--ranks={ranks}", "--json", *options, **launch).last_json()


def promised_gpus(deck):
    """The least and the most GPUs of 80 GB that the deck's opening comment names."""
    opening = deck.read_text().split("\n\n")[0]
    if "CPU cores" in opening:
        return []
    if "ONE GPU" in opening:
        return [1]
    found = re.search(r"([\d,]+) to ([\d,]+) GPUs", opening)
    assert found, f"{deck.name} does not say what it runs on"
    return [int(count.replace(",", "")) for count in found.groups()]


@pytest.mark.parametrize("deck", sorted(INPUT.glob("*.ini")), ids=lambda path: path.stem)
def test_each_example_deck_fits_what_it_names(deck, tokens, tmp_path):
    options = []
    if deck.stem == "upcycled":
        brief = f"--data.train={tokens}", "--data.valid=", "--run.stop-at=1"
        weft("train", INPUT / "quickstart.ini", *brief, cwd=tmp_path)
        weft("upcycle", "runs/quickstart", "moe", "--experts=4", "--top-k=2", cwd=tmp_path)
        options = [f"--model.path={tmp_path}/moe"]
    if deck.stem.startswith("bert"):
        (tmp_path / "config.json").write_text('{"model_type": "bert"}')
        options = [f"--model.path={tmp_path}"]
    if host := re.search(r"(\d+) GB of host memory", deck.read_text()):
        options.append(f"--host-memory={host[1]}GB")
    for ranks in promised_gpus(deck):
        planned = plan(deck, ranks, *options)
        assert planned["fits"]
        assert planned["device_bytes"] < 77 * GIB
        assert all((stage.get("routing_room") or 2) >= 2 for stage in planned["stages"])
        assert 0.2 < planned["estimated"]["mfu"] < 0.7
    if not promised_gpus(deck):
        assert plan(deck, 2, "--gpu=none", *options)["node_host_bytes"] < GIB


@pytest.mark.parametrize(
    ("deck", "parameters"),
    # As the Hugging Face Hub counts them.
    [
        ("gpt2-124m", 124_439_808),
        ("llama-3-8b", 8_030_261_248),
        ("deepseek-moe-16b", 16_375_728_128),
    ],
)
def test_parameters_are_the_published_models(deck, parameters):
    short = "--train.global-batch=8", "--train.micro-batch=1"
    assert plan(INPUT / f"{deck}.ini", 8, *short)["parameters"] == parameters


def test_all_1024_ranks_of_the_70b_layout_match():
    # Two micro-batches keep this short; benchmarks/plan_cost.py checks the deck's 64.
    short = "--train.global-batch=32", "--memory.chunk-size=256MiB", "--train.eval-every=0"
    planned = plan(INPUT / "llama-3-70b.ini", 1024, "--check", *short)
    assert planned["layout"].items() >= {"data": 16, "tensor": 8, "pipeline": 8}.items()
    # Each block makes ten calls for each micro-batch, on each of its 128 ranks.
    assert planned["matched_calls"] > 80 * 10 * 2 * 128


@pytest.mark.parametrize(
    ("workload", "options", "tokens_per_s", "gib"),
    # Measured on an H100; see docs/performance.md.
    [
        ("gpt2-124m", [], 594_164, 21.2),
        ("llama-1b", [], 72_673, 40.4),
        ("deepseek-moe-2b", [], 147_574, 47.3),
        ("deepseek-moe-2b", ["--memory.recompute=selective"], 144_032, 45.1),
    ],
)
def test_the_h100_workloads_are_planned_as_recorded(workload, options, tokens_per_s, gib):
    planned = plan(WORKLOADS / workload / "deck.ini", 1, *options)
    assert planned["device_bytes"] / GIB == pytest.approx(gib, rel=0.03)
    assert planned["estimated"]["tokens_per_s"] == pytest.approx(tokens_per_s, rel=0.1)


@pytest.fixture
def bare_deck(tmp_path):
    """No data, no length and no precision, and a model folder without weights."""
    shutil.copytree(INPUT / "models/gpt2-124m", tmp_path / "my model")
    deck = tmp_path / "deck.ini"
    deck.write_text("[model]\npath = my model\n[train]\nglobal-batch = 8\n")
    return deck


def test_the_defaults_are_those_of_the_machine_planned_for(bare_deck):
    on_gpu = plan(bare_deck, 1, cwd=bare_deck.parent)
    assert on_gpu == plan(bare_deck, 1, "--train.precision=bf16", "--train.deterministic=false")
    assert on_gpu != plan(bare_deck, 1, "--train.deterministic=true")
    for gpu, bytes_each in (("h100", 2), ("none", 4)):
        planned = plan(bare_deck, 1, f"--gpu={gpu}")
        weights = planned["stages"][0]["device"]["weights"]
        assert weights == pytest.approx(bytes_each * planned["parameters"], rel=0.01)
    assert sorted(path.name for path in bare_deck.parent.iterdir()) == ["deck.ini", "my model"]


def test_a_checkpoint_is_as_large_as_planned(new_run, tiny_config):
    run = new_run(tiny_config("llama"))
    run.train()
    groups = "model", "optimizer/exp_avg", "optimizer/exp_avg_sq"
    saved = sum(tensor.nbytes for group in groups for tensor in run.tensors(group).values())
    gpu = "--gpu=h100" if is_cuda_build() else "--gpu=none"
    planned = plan(run.deck, 1, gpu, f"--model.path={run.dir}")
    assert planned["checkpoint_bytes"] == saved
    assert planned["device_bytes"] == run.column("device_bytes")[-1]


def test_own_figures_replace_the_data_sheets(bare_deck):
    figures = "--tflops=312", "--memory-bandwidth=2039GB", "--node-bandwidth=300GB"
    figures += "--network-bandwidth=25GB", "--pcie-bandwidth=32GB"
    named = plan(bare_deck, 8, "--ranks-per-node=4", "--gpu=a100", "--network=ib-hdr")
    assert plan(bare_deck, 8, "--ranks-per-node=4", *figures)["estimated"] == named["estimated"]
    assert plan(bare_deck, 8)["estimated"]["step_s"] < named["estimated"]["step_s"]


def test_the_text_marks_estimates_and_says_what_does_not_fit(bare_deck):
    text = weft("plan", bare_deck, "--ranks=2", "--gpu-memory=4GiB", "--host-memory=1GiB").stdout
    counted, estimated = text.split("ESTIMATES")
    assert "tokens/s" in estimated
    assert "tokens/s" not in counted
    for words in ("NOT FIT the device", "memory.recompute", "NOT FIT the host", "async=false"):
        assert words in counted


@pytest.mark.parametrize(("deck", "ranks"), [("llama-3-8b", 6), ("deepseek-moe-16b", 8)])
def test_the_searchs_overrides_give_its_plan(deck, ranks):
    small = "--train.global-batch=24", "--model.set=num_hidden_layers=3", "--memory.limit=20GiB"
    found = plan(INPUT / f"{deck}.ini", ranks, "--search", *small)
    search = found.pop("search")
    assert found["fits"]
    assert found == plan(INPUT / f"{deck}.ini", ranks, *small, *search["overrides"])
    speeds = [row["estimated"]["tokens_per_s"] for row in search["ranking"]]
    assert len(speeds) > 1
    assert speeds == sorted(speeds, reverse=True)
    assert plan(INPUT / f"{deck}.ini", ranks, *small, *search["ranking"][-1]["overrides"])["fits"]


def test_the_search_keeps_given_keys_and_offloads_only_if_it_must(bare_deck):
    def overrides(*options):
        return weft("plan", bare_deck, "--search", *options).stdout.splitlines()[-1].split()

    assert {"--parallel.tensor=1", "--memory.placement=device"} <= set(overrides("--ranks=2"))
    assert "--parallel.tensor=2" in overrides("--ranks=2", "--parallel.tensor=2")
    assert "--memory.placement=auto" in overrides("--ranks=1", "--memory.limit=1.5GiB")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("", "--ranks is missing"),
        ("--ranks=0", "--ranks 0"),
        ("--ranks=1e9", "at most"),
        ("--ranks=3", "nearest layouts"),
        ("--ranks=1 --gpu=h1000", "h100"),
        ("--ranks=1 --tflops=0", "--tflops"),
        ("--ranks=1 --network-bandwidth=50", "with its unit"),
        ("--ranks=1 --train.global-batch=", "train.global-batch is not set"),
        ("--ranks=1 --train.global-batch=1e8", "too many to plan"),
        ("--ranks=1 --model.path=nowhere", "nowhere"),
        ("--ranks=17 --search", "no layout divides"),
        ("--ranks=2 --search --parallel.tensor=3", "no layout divides"),
        ("--ranks=2 --search --parallel.expert=2", "no layout divides"),
        ("--ranks=2 --search --memory.limit=1MiB", "no layout on 2 ranks fits"),
    ],
)
def test_bad_input_is_refused(bare_deck, options, words):
    result = weft("plan", bare_deck, *options.split(), expect=2)
    assert words in result.stderr
    assert not result.stdout


def test_json_is_all_that_is_printed(bare_deck):
    planned = json.loads(weft("plan", bare_deck, "--ranks=1", "--json").stdout)
    assert sum(planned["stages"][0]["device"].values()) == planned["device_bytes"]
