"""`weft plan`, as a user meets it. test_layout_sweep.py compares its memory with real runs."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from harness import REPOSITORY, is_cuda_build, weft
from harness.launch import EXECUTABLE, environment

INPUT = REPOSITORY / "input"
WORKLOADS = REPOSITORY / "benchmarks/workloads"
GIB = 2**30


def plan(deck, ranks, *options, **launch):
    return weft("plan", deck, f"--ranks={ranks}", "--json", *options, **launch).last_json()


SMOLLM2 = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}


def promised_gpus(deck):
    """The least and the most GPUs of 80 GB that the deck's opening comment names."""
    opening = deck.read_text().split("\n\n")[0]
    if "CPU cores" in opening:
        return []
    if "ONE GPU" in opening:
        return [1]
    if "on one node with 8 GPUs" in opening:
        return [8]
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
    if tuned := re.fullmatch(r"(.*)-(lora|dpo)", deck.stem):
        options = [f"--model.path={INPUT}/models/{tuned[1]}/config.json"]
    if deck.stem == "chat":
        (tmp_path / "config.json").write_text(json.dumps(SMOLLM2))
        options = [f"--model.path={tmp_path}"]
    if least := re.search(r"GPU of (\d+) GB or more", deck.read_text()):
        options.append(f"--gpu-memory={least[1]}GiB")
    if host := re.search(r"(\d+) GB of host memory", deck.read_text()):
        options.append(f"--host-memory={host[1]}GB")
    for ranks in promised_gpus(deck):
        planned = plan(deck, ranks, *options)
        assert planned["fits"]
        assert planned["device_bytes"] < 77 * GIB
        # Qwen3's state nearly fills 16 GPUs, so there its experts keep little above the even load.
        room = 1 if (deck.stem, ranks) == ("qwen3-30b-a3b", 16) else 2
        assert all((stage.get("routing_room") or 2) >= room for stage in planned["stages"])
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


def test_a_check_keeps_only_a_few_bytes_for_each_call():
    # A child's peak starts at its parent's size, so a small process starts weft.
    print_peak = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"""

    def plan_and_peak(*options):
        command = [sys.executable, "-c", print_peak, EXECUTABLE, "plan", INPUT / "llama-3-70b.ini"]
        command += ["--ranks=64", "--train.global-batch=32", "--json", *options]
        planned, peak = subprocess.check_output(command, env=environment()).splitlines()
        return json.loads(planned), int(peak)

    _, unchecked_peak = plan_and_peak()
    checked, peak = plan_and_peak("--check")
    assert peak - unchecked_peak < 20 * checked["matched_calls"]


def test_all_1024_ranks_match_when_experts_get_their_rows_in_rounds():
    deck = INPUT / "qwen3-30b-a3b.ini"
    short = "--train.global-batch=1024", "--memory.chunk-size=256MiB", "--train.eval-every=0"
    layout = "--parallel.pipeline=2", "--model.set=num_hidden_layers=2"
    planned = plan(deck, 1024, "--check", *short, *layout)
    assert planned["layout"].items() >= {"data": 512, "expert": 8}.items()
    # Each rank has a block, which gathers counts and makes eight exchanges for each micro-batch.
    assert planned["matched_calls"] > 1024 * 9 * 2


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("llama-3-8b", "context=4 tensor=2"),
        ("llama-3-8b", "context=4 context-mode=ring"),
        ("qwen3-30b-a3b", "expert=8"),
    ],
)
def test_1024_ranks_match_under_each_overlap(bare_deck, model, layout):
    options = [f"--parallel.{key}" for key in [*layout.split(), "pipeline=2"]]
    options += [f"--model.path={INPUT}/models/{model}", "--model.set=num_hidden_layers=2"]
    options += ["--data.sequence-length=16384", "--train.micro-batch=1", "--checkpoint.every=off"]
    options += ["--memory.chunk-size=1GiB", "--memory.shard-ranks=8"]
    if "expert" in layout:
        options += ["--model.set=num_experts=8", "--model.set=num_experts_per_tok=2"]
    batch = {"context=4 tensor=2": 128, "expert=8": 1024}.get(layout, 256)
    planned = plan(bare_deck, 1024, "--check", f"--train.global-batch={batch}", *options)
    assert planned["micro_batches"] == 2
    assert planned["matched_calls"] > 20 * 1024


@pytest.mark.parametrize(
    ("workload", "options", "tokens_per_s", "gib"),
    # Measured on an H100; see docs/performance.md.
    [
        ("gpt2-124m", [], 640_562, 21.2),
        ("llama-1b", [], 77_841, 40.4),
        ("deepseek-moe-2b", [], 153_987, 44.9),
        ("llama-2b", [], 45_056, 48.1),
        ("llama-1b-16k", [], 53_274, 40.4),
        ("llama-1b", ["--train.precision=fp8"], 100_515, 38.8),
        ("deepseek-moe-2b", ["--train.precision=fp8"], 180_004, 49.1),
        ("llama-6b", [], 12_268, 76.5),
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
    figures += "--network-bandwidth=25GB", "--pcie-bandwidth=32GB", "--multiprocessors=108"
    alike = "--ranks-per-node=4", "--train.micro-batch=1"
    named = plan(bare_deck, 8, *alike, "--gpu=a100", "--network=ib-hdr")
    # An L40S has other figures than an A100, but takes the same kernels.
    assert plan(bare_deck, 8, *alike, "--gpu=l40s", *figures)["estimated"] == named["estimated"]
    assert plan(bare_deck, 8)["estimated"]["step_s"] < named["estimated"]["step_s"]


def test_both_sequences_of_a_pair_count_as_tokens():
    step_tokens = 4 * 2 * 2048
    options = f"--model.path={INPUT}/models/llama-3-8b/config.json", "--train.global-batch=4"
    options += "--train.epochs=", f"--train.tokens={100 * step_tokens}"
    speed = plan(INPUT / "llama-3-8b-dpo.ini", 1, *options)["estimated"]
    assert speed["tokens_per_s"] * speed["step_s"] == pytest.approx(step_tokens)
    assert speed["run_s"] / speed["step_s"] == pytest.approx(100)


def test_nccls_buffers_lower_the_limit():
    deck = REPOSITORY / "input/deepseek-moe-16b.ini"
    small = "--model.set=num_hidden_layers=2", "--train.global-batch=8"
    alone = plan(deck, 1, *small, "--parallel.expert=1")
    replicas = plan(deck, 8, *small, "--parallel.expert=1")
    all_to_all = plan(deck, 8, *small)
    assert 0 == alone["nccl_bytes"] < replicas["nccl_bytes"] < 1e9
    # NCCL is reported to take 3.3 GB for an all-to-all on 8 H100s.
    assert 3.3e9 <= all_to_all["nccl_bytes"] - replicas["nccl_bytes"] <= 4e9
    lost = alone["device_limit_bytes"] - all_to_all["device_limit_bytes"]
    assert lost == all_to_all["nccl_bytes"]


def test_the_text_marks_estimates_and_says_what_does_not_fit(bare_deck):
    text = weft("plan", bare_deck, "--ranks=2", "--gpu-memory=4GiB", "--host-memory=1GiB").stdout
    counted, estimated = text.split("ESTIMATES")
    assert "tokens/s" in estimated
    assert "tokens/s" not in counted
    for words in ("NOT FIT the device", "memory.recompute", "NOT FIT the host", "async=false"):
        assert words in counted


@pytest.mark.parametrize("workload", ["llama-6b", "cpu-llama"])
def test_a_small_host_gets_advice_that_lowers_the_need(workload):
    deck = WORKLOADS / workload / "deck.ini"
    gpu = "--gpu=none" if workload.startswith("cpu") else "--gpu=h100"
    advice = weft("plan", deck, "--ranks=1", gpu, "--host-memory=1MiB").stdout.split("the host:")[1]
    assert "memory.recompute=full" in advice
    assert "placement" not in advice
    thrifty = plan(deck, 1, gpu, "--memory.recompute=full")
    assert thrifty["node_host_bytes"] < plan(deck, 1, gpu)["node_host_bytes"]


@pytest.mark.parametrize(
    ("deck", "key", "far_fraction"),
    # The first group of 6 lies on one node, and the second is split into 2 and 4. A ring then has
    # 2 of its 6 hops between nodes, and in an exchange some rank has 4 of its 5 peers far away.
    [
        ("gpt2-124m", "tensor", 2 / 6),
        ("gpt2-124m", "context", 4 / 5),
        ("deepseek-moe-16b", "expert", 4 / 5),
    ],
)
def test_groups_that_straddle_nodes_are_charged(deck, key, far_fraction):
    options = [INPUT / f"{deck}.ini", 24, f"--parallel.{key}=6", "--network=ethernet-25"]
    options += ["--train.global-batch=24", "--train.micro-batch=1", "--data.sequence-length=768"]
    if key == "expert":
        options += ["--model.set=n_routed_experts=12", "--model.set=num_hidden_layers=2"]
    purpose = key.replace("expert", "experts")
    whole, split = (plan(*options, f"--ranks-per-node={count}") for count in (6, 8))
    near, sent = (planned["stages"][0]["sent_bytes"][purpose] for planned in (whole, split))
    assert near["network"] == 0
    assert sent["network"] == pytest.approx(far_fraction * near["node"], rel=0.01)
    assert sent["node"] == pytest.approx((1 - far_fraction) * near["node"], rel=0.01)
    assert split["estimated"]["step_s"] > sent["network"] / split["machine"]["network_bandwidth"]


def test_a_handover_is_charged_if_it_leaves_a_node_for_any_rank(bare_deck):
    # Rank 0 hands over to rank 2 on its node, but rank 1 to rank 3 on the next.
    planned = plan(bare_deck, 4, "--parallel.pipeline=2", "--ranks-per-node=3")
    for stage in planned["stages"]:
        assert stage["sent_bytes"]["pipeline"]["node"] == 0
        assert stage["sent_bytes"]["pipeline"]["network"] > 0


def test_the_search_keeps_tensor_groups_off_a_slow_network():
    found = plan(INPUT / "gpt2-124m.ini", 24, "--search", "--network=ethernet-25")
    assert 8 % found["layout"]["tensor"] == 0


def test_a_search_passes_over_the_shapes_that_fp8_refuses(bare_deck):
    def search(length, **launch):
        options = "--ranks=4", "--search", "--train.precision=fp8", "--parallel.context=1"
        return weft("plan", bare_deck, *options, f"--data.sequence-length={length}", **launch)

    assert "--train.micro-batch=" in search(8).stdout
    assert "multiple of 16 tokens" in search(5, expect=2).stderr


def test_fp8_is_planned_where_it_runs(bare_deck):
    for gpu in ("h100", "l40s", "none"):
        assert plan(bare_deck, 1, f"--gpu={gpu}", "--train.precision=fp8")["fits"]


@pytest.mark.parametrize(
    ("option", "loops"),
    [
        ("--gpu=h200", False),
        ("--gpu=a100", False),
        ("--gpu=b200", False),
        ("--train.precision=fp32", True),
    ],
)
def test_the_plan_says_where_experts_lack_the_grouped_gemm(option, loops):
    deck = WORKLOADS / "deepseek-moe-2b/deck.ini"
    assert ("loops" in weft("plan", deck, "--ranks=1", option).stdout) == loops
    assert plan(deck, 1, option)["estimated"].get("loops_over_experts", False) == loops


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
        ("--ranks=3 --parallel.tensor=2", "nearest layouts"),
        ("--ranks=1 --gpu=h1000", "h100"),
        ("--ranks=1 --gpu=a100 --train.precision=fp8", "capability 8.9"),
        ("--ranks=1 --gpu=a100-40gb --train.precision=fp8 --search", "capability 8.9"),
        ("--ranks=1 --gpu=none --gpu-memory=1GiB", "--host-memory"),
        ("--ranks=1 --tflops=0", "--tflops"),
        ("--ranks=1 --network-bandwidth=50", "with its unit"),
        ("--ranks=1 --train.global-batch=", "train.global-batch is not set"),
        ("--ranks=1 --train.global-batch=1e8", "too many to plan"),
        ("--ranks=1 --model.path=nowhere", "nowhere"),
        ("--ranks=2 --search --parallel.tensor=3", "no layout divides"),
        ("--ranks=2 --search --parallel.expert=2", "no layout divides"),
        ("--ranks=2 --search --memory.limit=1MiB", "no layout on 2 ranks fits"),
    ],
)
def test_bad_input_is_refused(bare_deck, options, words):
    result = weft("plan", bare_deck, *options.split(), expect=2)
    assert words in result.stderr
    assert not result.stdout


def test_a_poor_layout_is_pointed_out():
    def advice(ranks, *options):
        small = "--model.set=num_hidden_layers=8", "--train.eval-every=0"
        return " ".join(plan(INPUT / "llama-3-8b.ini", ranks, *small, *options)["advice"])

    assert not advice(16, "--train.global-batch=32")
    assert "tensor group spans nodes" in advice(
        16, "--train.global-batch=2", "--parallel.tensor=16"
    )
    assert "virtual-stages" in advice(8, "--train.global-batch=4", "--parallel.pipeline=4")
    assert "is padding" in advice(6, "--train.global-batch=4")
    slow = advice(16, "--train.global-batch=16", "--memory.zero=3", "--network=ethernet-25")
    assert "memory.shard-ranks" in slow
    assert "recompute=none" in advice(2, "--train.global-batch=2", "--memory.recompute=full")


def test_the_search_shards_within_nodes_on_a_slow_network():
    options = "--network=ethernet-100", "--train.global-batch=256", "--parallel.pipeline=1"
    options += "--parallel.tensor=1", "--parallel.context=1", "--train.micro-batch=1"
    options += "--model.set=num_hidden_layers=4", "--memory.zero=3"
    found = plan(INPUT / "llama-3-8b.ini", 16, "--search", *options)
    assert "--memory.shard-ranks=8" in found["search"]["overrides"]


def test_the_plan_names_the_keys_that_save_memory(bare_deck):
    def layout(*options):
        text = weft("plan", bare_deck, "--ranks=4", "--train.micro-batch=1", *options).stdout
        return re.search(r"^layout .*?; (.*)", text, re.MULTILINE)[1]

    keys = "--memory.shard-ranks=2", "--memory.recompute=full", "--memory.placement=host"
    assert layout(*keys) == "ZeRO 1 in groups of 2, recompute full, placement host"
    assert layout("--memory.shard-ranks=8") == "ZeRO 1"


def test_the_plan_gives_the_automatic_choice_as_overrides(bare_deck):
    tight = "--model.set=n_layer=2", "--memory.limit=800MiB"
    found = plan(bare_deck, 2, "--parallel.auto=true", *tight)
    assert found == plan(bare_deck, 2, *tight, *found["overrides"])


def test_json_is_all_that_is_printed(bare_deck):
    planned = json.loads(weft("plan", bare_deck, "--ranks=1", "--json").stdout)
    assert sum(planned["stages"][0]["device"].values()) == planned["device_bytes"]
