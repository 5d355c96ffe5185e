"""`weft rehearse`. Times are checked only against what the links alone must take."""

import pytest

from harness import as_options, weft, write_deck
from preloads import dirty_memory

LENGTH, BATCH = 16, 16
FOUR_LAYERS = {"num_hidden_layers": 4}


@pytest.fixture
def rehearse(tmp_path):
    """Runs on a deck that names no data, in a folder that must stay as it is."""

    def run(config, ranks, settings, *options, command="rehearse", expect=0):
        deck = {"model.path": config, "data.sequence-length": LENGTH, "train.global-batch": BATCH}
        write_deck(tmp_path / "deck.ini", {**deck, "train.micro-batch": 1})
        words = "deck.ini", f"--ranks={ranks}", *as_options(settings), *options
        result = weft(command, *words, cwd=tmp_path, expect=expect, env=dirty_memory())
        assert [path.name for path in tmp_path.iterdir()] == ["deck.ini"]
        return result.last_json() if "--json" in options else result.output

    return run


@pytest.mark.nccl
@pytest.mark.parametrize(
    ("family", "ranks", "settings", "options"),
    [
        ("llama", 16, {"parallel.tensor": 2, "parallel.context": 2, "parallel.pipeline": 2}, []),
        ("llama", 4, {"memory.zero": 3, "memory.placement": "host"}, ["--free-links"]),
        ("llama", 4, {"parallel.pipeline": 2, "memory.zero": 2}, []),
        ("llama", 4, {"parallel.pipeline": 2, "parallel.virtual-stages": 2}, ["--rank=3"]),
        ("llama", 6, {"parallel.context": 3, "optimizer.name": "muon"}, []),
        ("qwen3_moe", 2, {"parallel.expert": 2, "data.document-mask": True}, []),
        ("qwen3_moe", 8, {"parallel.expert": 4, "parallel.tensor": 2}, []),
        ("qwen3_moe", 4, {"parallel.expert": 2, "memory.recompute": "full"}, ["--routing=skewed"]),
    ],
)
def test_a_rehearsal_stays_finite_in_the_planned_memory(
    rehearse, tiny_config, family, ranks, settings, options
):
    job = tiny_config(family, **FOUR_LAYERS), ranks, {**settings, "train.precision": "bf16"}
    result = rehearse(*job, "--json", "--steps=3", "--gpu=h100", *options)
    assert result["finite"]
    assert result["tokens_per_s"] * result["step_s"] == pytest.approx(LENGTH * BATCH)
    assert 0 <= sum(result["exposed_s"].values()) < result["step_s"]
    stages = sorted(stage for rank in result["rehearsed"] for stage in rank["stages"])
    assert stages == list(range(settings.get("parallel.pipeline", 1)))
    planned = rehearse(*job, "--json", command="plan")
    assert result["planned_step_s"] == pytest.approx(planned["estimated"]["step_s"])
    if "--rank=3" not in options:
        assert result["device_bytes"] == planned["device_bytes"]


@pytest.mark.nccl
@pytest.mark.parametrize(
    ("family", "kind", "settings"),
    [
        ("llama", "tensor", {"parallel.tensor": 2}),
        ("llama", "context", {"parallel.context": 2}),
        ("llama", "data", {"memory.zero": 3}),
        ("qwen3_moe", "experts", {"parallel.expert": 2}),
    ],
)
def test_a_step_lasts_as_long_as_its_links_need(rehearse, tiny_config, family, kind, settings):
    job = tiny_config(family), 2, settings
    # A long step on a GPU is also warmed up in its own way, which one case is enough to run.
    machine = ["--gpu=h100"] if kind == "data" else []
    sent = rehearse(*job, "--json", "--train.precision=fp32", command="plan")["stages"][0][
        "sent_bytes"
    ][kind]["node"]
    seconds = 1
    link = f"--node-bandwidth={round(sent / seconds)}B"
    slow = rehearse(*job, "--json", "--steps=1", "--train.precision=fp32", link, *machine)
    # Only three micro-batches were run, so this also checks how they stand for the others.
    assert slow["timed_micro_batches"] == 3 < slow["micro_batches"]
    assert slow["step_s"] > seconds
    assert slow["exposed_s"][kind] > 0
    assert slow["exposed_s"]["offload"] == slow["exposed_s"]["pipeline"] == 0


def test_stages_of_one_kind_are_rehearsed_once(rehearse, tiny_config):
    config = tiny_config("llama", num_hidden_layers=8, vocab_size=8, bos_token_id=1, eos_token_id=2)
    text = rehearse(config, 1024, {"parallel.pipeline": 4, "train.global-batch": 1024}, "--steps=1")
    assert "rank 256, for stages 1 2:" in text, text
    assert "REHEARSED" in text


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--rank=2", "the job's ranks are 0 to 1"),
        ("--routing=skewed", "has no experts"),
        ("--memory.limit=100KB", "a rank needs"),
    ],
)
def test_bad_input_is_refused(rehearse, tiny_config, option, cause):
    assert cause in rehearse(tiny_config("llama"), 2, {}, option, expect=2)
