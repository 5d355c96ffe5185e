"""Published weights give the loss that transformers gives, and can be fine-tuned."""

from pathlib import Path
from pydoc_data.topics import topics

import pytest

from harness import write_megatron

pytestmark = pytest.mark.hub

SAMPLES, LENGTH = 2, 48


@pytest.fixture(
    scope="module", params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def model(request):
    import httpx
    from huggingface_hub import hf_hub_download

    try:
        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            path = hf_hub_download(request.param, name)
    except (OSError, httpx.HTTPError) as error:
        pytest.skip(f"cannot download {request.param}: {error}")
    return Path(path).parent


def test_loss_equals_transformers_and_fine_tuning_lowers_it(new_run, model, tmp_path):
    from tokenizers import Tokenizer

    from harness import reference

    ids = Tokenizer.from_file(str(model / "tokenizer.json")).encode(topics["execmodel"]).ids
    prose = write_megatron(tmp_path / "prose", [ids[: SAMPLES * LENGTH + 1]])
    batch = next(reference.batches_in_order(prose, SAMPLES, LENGTH))
    expected = reference.loss_of(reference.load(model), batch).item()
    run = new_run(
        model,
        {
            "data.train": prose,
            "data.valid": prose,
            "data.sequence-length": LENGTH,
            "train.global-batch": SAMPLES,
            "train.micro-batch": SAMPLES,
            "train.steps": 2,
            "train.eval-every": 2,
            "optimizer.lr": 5e-5,
            "checkpoint.every": "off",
        },
    )
    score = run.evaluate()
    assert score["tokens"] == SAMPLES * LENGTH
    assert score["loss"] == pytest.approx(expected, abs=1e-4)
    run.train()
    assert run.metrics()[-1]["valid_loss"] < expected - 0.1
