"""`weft export`, and the files that weft imports, against transformers and torch."""

import os
import resource
import shutil
import struct
import subprocess
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file

from exported import FORMATS, assert_equal, through_weft
from harness import weft
from harness.launch import EXECUTABLE
from harness.models import FAMILIES, config_in, load_strictly, write_config

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 32,
}


def folder_with_config(source, folder):
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    return folder


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_goes_out_and_comes_back(tiny_model, tmp_path, family, file_format):
    source = tiny_model(family, max_shard_size="40KB")
    weft("export", source, tmp_path / "out", "--format", file_format)
    original, exported = load_strictly(source), load_strictly(tmp_path / "out")
    assert type(exported) is type(original)
    assert_equal(exported.state_dict(), original.state_dict())
    assert_equal(through_weft(tmp_path / "out", tmp_path / "back"), original.named_parameters())


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_rounds_as_torch_does(tiny_model, tmp_path, file_format, name, dtype):
    weights = load_file(tiny_model("llama") / "model.safetensors")
    edges = [0.0, 1e-7, 3e-8, 6.1e-5, 65504, 65519, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, -1e-40]
    weights["lm_head.weight"][0, : len(edges)] = torch.tensor(edges)
    source = folder_with_config(tiny_model("llama"), tmp_path / "source")
    save_file(weights, source / "model.safetensors")
    expected = {key: tensor.to(dtype) for key, tensor in weights.items()}

    weft("export", source, tmp_path / "out", "--format", file_format, "--dtype", name)
    assert_equal(load_strictly(tmp_path / "out").state_dict(), expected)
    weft("export", tmp_path / "out", tmp_path / "again")  # In the config's dtype.
    assert_equal(load_file(tmp_path / "again/model.safetensors"), expected)


@pytest.mark.parametrize("zipped", [True, False])
def test_imports_what_torch_saves(tiny_model, tmp_path, zipped):
    state = load_strictly(tiny_model("gpt2")).state_dict()  # The head shares the embedding's data.

    def change(name, view):
        state[f"transformer.{name}"] = view(state[f"transformer.{name}"])

    change("h.0.mlp.c_fc.weight", lambda w: w.T.contiguous().T)
    change("h.0.mlp.c_proj.weight", lambda w: torch.cat([w, w + 1], 1)[:, 7:39])
    change("h.1.mlp.c_fc.weight", lambda w: w.repeat_interleave(3, 1)[:, 1::3])
    change("h.1.mlp.c_fc.bias", lambda w: w[5:6].expand(len(w)))
    change("ln_f.weight", torch.nn.Parameter)
    change("ln_f.bias", torch.Tensor.double)
    change("h.1.attn.c_proj.weight", lambda w: w.half().T)
    change("wpe.weight", torch.Tensor.bfloat16)
    expected = {key: value.detach().float() for key, value in state.items() if "lm_head" not in key}
    state["transformer.h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool)
    state["transformer.h.0.attn.masked_bias"] = torch.tensor(-1e4)

    source = folder_with_config(tiny_model("gpt2"), tmp_path / "source")
    torch.save(state, source / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_equal(through_weft(source, tmp_path / "out"), expected)


def test_imports_a_zip_without_checksums(tiny_model, tmp_path):
    weights = load_file(tiny_model("llama") / "model.safetensors")
    source = folder_with_config(tiny_model("llama"), tmp_path / "source")
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(weights, source / "pytorch_model.bin")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_equal(through_weft(source, tmp_path / "out"), weights)


def test_a_flipped_byte_in_a_bin_ends_all_ranks(new_run, tiny_model, tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    weights = load_file(tiny_model("llama") / "model.safetensors")
    file = folder_with_config(tiny_model("llama"), tmp_path / "source") / "pytorch_model.bin"
    torch.save(weights, file)
    content = bytearray(file.read_bytes())
    content[content.index(weights[name][-1].numpy().tobytes())] ^= 1  # In the second rank's half.
    file.write_bytes(content)

    message = f"{name} does not match its checksum"
    run = new_run(file.parent)
    assert run.train({"parallel.tensor": 2}, ranks=2, expect=2).stderr.count(message) == 1
    assert not run.dir.exists()
    assert message in weft("inspect", file.parent, "--check", expect=2).stderr
    assert message in weft("export", file.parent, tmp_path / "out", expect=2).stderr
    assert not (tmp_path / "out").exists()


def test_runs_no_pickled_code(tiny_model, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    source = folder_with_config(tiny_model("llama"), tmp_path / "source")
    torch.save({"lm_head.weight": MakesFolder()}, source / "pytorch_model.bin")
    assert "posix.mkdir" in weft("export", source, tmp_path / "out", expect=2).stderr
    assert list(tmp_path.iterdir()) == [source]


def test_zip_entries_are_stored_and_aligned(tiny_model, tmp_path):
    weft("export", tiny_model("qwen2"), tmp_path, "--format", "torch")
    content = (tmp_path / "pytorch_model.bin").read_bytes()
    with zipfile.ZipFile(tmp_path / "pytorch_model.bin") as archive:
        assert archive.testzip() is None
        for entry in archive.infolist():
            lengths = struct.unpack_from("<HH", content, entry.header_offset + 26)
            assert (entry.header_offset + 30 + sum(lengths)) % 64 == 0
            assert entry.compress_type == zipfile.ZIP_STORED


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_headless_models_stay_headless(tiny_model, tmp_path, family):
    body = load_strictly(tiny_model(family)).base_model
    body.save_pretrained(tmp_path / "source")
    weights = through_weft(tmp_path / "source", tmp_path / "out")
    assert_equal(weights, body.state_dict())
    assert type(load_strictly(tmp_path / "out")) is type(body)


@pytest.mark.parametrize("scaling", [{"rope_type": "default"}, LLAMA3])
def test_rope_is_written_where_both_versions_of_transformers_look(tiny_model, tmp_path, scaling):
    source = tmp_path / "source"
    shutil.copytree(tiny_model("llama"), source)
    write_config(source, "llama", rope_parameters={"rope_theta": 500000, **scaling})
    weft("export", source, tmp_path / "out")

    config = config_in(tmp_path / "out")
    assert config["rope_theta"] == 500000
    assert config["rope_scaling"] == ({**LLAMA3, "type": "llama3"} if scaling is LLAMA3 else None)
    assert "rope_parameters" not in config
    assert config["torch_dtype"] == config["dtype"] == "float32"
    ids = torch.arange(100)[None]
    assert torch.equal(
        load_strictly(tmp_path / "out")(ids).logits, load_strictly(source)(ids).logits
    )


def test_refusals_write_nothing(tiny_model, tiny_config, tmp_path):
    out = tmp_path / "out"
    assert "without weights" in weft("export", tiny_config("llama"), out, expect=2).stderr
    assert "no weights" in weft("export", tiny_config("llama").parent, out, expect=2).stderr
    source = tmp_path / "source"
    shutil.copytree(tiny_model("llama"), source)
    write_config(source, "llama", rope_scaling={"rope_type": "spiral"})
    assert "spiral" in weft("export", source, out, expect=2).stderr
    write_config(source, "llama", attention_bias=True)
    assert "q_proj.bias" in weft("export", source, out, expect=2).stderr
    assert not out.exists()


def test_variants_and_force(tiny_model, tmp_path):
    out = tmp_path / "out"
    weft("export", tiny_model("llama"), out, "--variant", "a")
    assert "--force" in weft("export", tiny_model("llama"), out, "--variant", "a", expect=2).stderr
    weft("export", out, out, "--variant", "b", "--dtype", "bf16")
    weft(
        "export", out, out, "--from-variant", "b", "--variant", "a", "--format", "torch", "--force"
    )
    assert sorted(path.name for path in out.iterdir()) == [
        "config.json",
        "generation_config.json",
        "model.b.safetensors",
        "pytorch_model.a.bin",
    ]
    rounded = load_file(out / "model.b.safetensors")
    assert_equal(
        torch.load(out / "pytorch_model.a.bin"), {k: v.float() for k, v in rounded.items()}
    )


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_failed_write_keeps_the_old_model(tiny_model, tmp_path, file_format):
    weft("export", tiny_model("gpt2"), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = subprocess.run(
        [EXECUTABLE, "export", tiny_model("llama"), tmp_path, "--force", "--format", file_format],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
        restore_signals=False,  # Python ignores SIGXFSZ, so the write fails as on a full disk.
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "File too large" in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("file_format", FORMATS)
def test_memory_does_not_grow_with_the_model(tiny_model, tmp_path, file_format):
    weights = load_file(tiny_model("gpt2") / "model.safetensors")
    rows = 2**19  # One tensor of 64 MiB, twice what the process may hold.
    weights["transformer.wte.weight"] = torch.ones(rows, 32)
    source = write_config(tmp_path / "source", "gpt2", vocab_size=rows).parent
    save_file(weights, source / "model.safetensors")
    limit = 2**25
    subprocess.run(
        [EXECUTABLE, "export", source, tmp_path / "out", "--format", file_format],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (limit, limit)),
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
        check=True,
        timeout=60,
    )
    assert load_strictly(tmp_path / "out").transformer.wte.weight.eq(1).all()
