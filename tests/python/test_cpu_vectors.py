"""The kernels for each set of vector instructions, of which other tests reach only the widest."""

import pytest

from harness import assert_tensors_close


@pytest.mark.parametrize("vectors", ["baseline", "avx2"])
def test_narrower_vectors_give_the_gradients_of_transformers(new_run, tiny_model, vectors):
    from harness import reference

    run = new_run(tiny_model("llama"), {"optimizer.clip-norm": 0})
    run.train(env={"WEFT_CPU_VECTORS": vectors})
    assert_tensors_close(run.gradients(), reference.train(run).gradients)


def test_unknown_vectors_are_refused(new_run, tiny_config):
    result = new_run(tiny_config("llama")).train(env={"WEFT_CPU_VECTORS": "sse"}, ranks=2, expect=2)
    assert result.stderr.count("WEFT_CPU_VECTORS must be baseline, avx2 or avx512") == 1
