"""weft verify, with which users prove a layout on their own machines."""

import pytest

from harness.models import DROPOUT, edited_weights, write_model


def test_a_sound_layout_passes_and_writes_nothing(new_run, tiny_config):
    # The deck's precision is not the one compared.
    run = new_run(tiny_config("gpt2", **DROPOUT), {"train.precision": "bf16"})
    layout = {"parallel.tensor": 2, "parallel.pipeline": 2, "memory.recompute": "full"}
    result = run.command("verify", layout, ranks=4)
    assert "transformer." in result.stdout
    assert not run.dir.exists()


@pytest.mark.parametrize("start", ["tiny_config", "tiny_model"])
def test_layers_shrinks_a_model_that_does_not_fit(request, new_run, one_rank, tiny_config, start):
    model = request.getfixturevalue(start)("llama", num_hidden_layers=40)
    small = one_rank(tiny_config("llama", num_hidden_layers=4))
    run = new_run(model, {"memory.limit": small.column("device_bytes")[0]})
    layout = {"parallel.pipeline": 2}
    assert "--layers" in run.command("verify", layout, ranks=2, expect=2).stderr
    run.command("verify", layout, "--layers", 2, ranks=2)


def test_gradients_that_cannot_be_shown_equal_fail(new_run, tmp_path):
    with edited_weights(write_model(tmp_path, "llama")) as weights:
        weights["model.norm.weight"][0] = float("inf")
    result = new_run(tmp_path).command("verify", {"parallel.tensor": 2}, ranks=2, expect=1)
    assert "FAILED" in result.stdout
    assert "lm_head.weight: relative L2 error" in result.stdout
