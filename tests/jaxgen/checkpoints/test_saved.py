"""`lm.save`, and `load` on what it wrote."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import checkpoints
import huggingface_hub
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore
from etils import epath

import jaxgen
from jaxgen.checkpoints import open_checkpoint, saved
from jaxgen.checkpoints.orbax_files import FilesHandler
from jaxgen_kernels.backend import Backend
from jaxgen_kernels.weight import Weight
from jaxgen_models.formats import orbax
from jaxgen_models.formats.config_json import parse_config
from jaxgen_models.formats.config_record import config_record, recorded_config
from jaxgen_models.formats.tensors import ALL

KEPT = Path(checkpoints.__file__).with_name("saved")
PROMPT = "A prompt longer than the window."


def assert_same(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for one, other in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(KEPT / "version-1", tmp_path / "copy"))


@pytest.mark.parametrize("version", range(1, saved.VERSION + 1))
def test_every_version_opens(version):
    lm = jaxgen.load(KEPT / f"version-{version}", kernels="reference", dtype="float32")
    expected = np.load(KEPT / f"version-{version}.npy")
    np.testing.assert_allclose(lm.logits(PROMPT)[-4:], expected, atol=1e-3)
    assert lm.recommended == jaxgen.Sampling(temperature=0.5, top_k=7)
    assert lm.tokenizer.stop_tokens == {checkpoints.EOS, checkpoints.END, checkpoints.USER}


def test_int4_comes_back_bit_for_bit(tiny_int4, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    tiny_int4.save("a/naïve model #1?")
    lm = jaxgen.load("a/naïve model #1?")
    assert_same(lm.model, tiny_int4.model)
    chat = [{"role": "user", "content": "a b c"}]
    assert lm.tokenizer.encode_chat(chat) == tiny_int4.tokenizer.encode_chat(chat)
    data = sum(map(len, contents(tmp_path).values()))
    assert data < lm.model.config.parameters * 0.75 + 32_000  # the head and embedding are int8
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["llama3", "qwen2", "gpt2"])
def test_families(name, tmp_path):
    lm = jaxgen.load(checkpoints.write_tiny(tmp_path / "source", name), kernels="reference")
    lm.save(tmp_path / "saved")
    assert_same(jaxgen.load(tmp_path / "saved", kernels="reference").model, lm.model)


@pytest.mark.parametrize("name", checkpoints.TINY)
def test_configurations(name):
    config = parse_config(checkpoints.TINY[name])
    assert recorded_config(json.loads(json.dumps(config_record(config)))) == config


@pytest.mark.parametrize(
    "backend", [Backend("cpu", "avx2"), Backend("tpu", "TPU v5 lite")], ids=str
)
def test_the_layout_is_no_platforms(backend, tmp_path):
    source = checkpoints.write_tiny(tmp_path, hidden_size=256, intermediate_size=256)
    model = jaxgen.load(source, quantize="int4", kernels="reference").model
    packed = model.replace(layers=model.layers[:1], head=model.head.packed(backend))
    assert packed.head.backend == backend
    assert_same(*(orbax.stored_tensors(it)[1]["head.weight"] for it in (model, packed)))


def test_orbax_itself_restores_the_codes(tiny_int4, tmp_path):
    tiny_int4.save(tmp_path)
    arrays = ocp.PyTreeCheckpointer().restore(tmp_path / "save_1/weights")["layers.1.down.weight"]
    codes = np.asarray(tiny_int4.model.layers[1].feed_forward.down.unpacked().values).astype(int)
    np.testing.assert_array_equal(arrays["values"], codes[:, ::2] % 16 + codes[:, 1::2] % 16 * 16)


def test_every_kind_of_weight(tmp_path):
    lm = jaxgen.load(KEPT / "version-1", kernels="reference")
    lm.save(tmp_path)
    assert_same(jaxgen.load(tmp_path, kernels="reference").model, lm.model)


@pytest.mark.parametrize(
    ("module", "columns"),
    [
        ("layers.0.qkv", slice(16, 48)),  # groups of 16
        ("layers.0.out", slice(3, 9)),  # dense
        ("layers.1.down", slice(64, None)),  # offsets, and a short last group
        ("layers.0.down", slice(32, 64)),  # permuted
        ("layers.1.qkv", ALL),  # int8
    ],
)
def test_slices(module, columns):
    tensors = open_checkpoint(KEPT / "version-1").tensors()

    def read(*slices):
        tensor = tensors.read(f"{module}.weight", *slices)
        return jax.jit(Weight.matrix)(tensor) if isinstance(tensor, Weight) else tensor

    part = read(slice(5, 1000), columns)
    assert part.size
    np.testing.assert_array_equal(part, np.asarray(read())[5:, columns])


def test_a_slice_cannot_split_a_group():
    with pytest.raises(ValueError, match="whole groups"):
        open_checkpoint(KEPT / "version-1").tensors().read("layers.0.qkv.weight", ALL, slice(8, 32))


def test_a_slice_reads_only_its_share(tmp_path, monkeypatch):
    def bytes_read():
        (metric,) = tensorstore.experimental_collect_matching_metrics(
            "/tensorstore/kvstore/file/bytes_read"
        )
        return metric["values"][0]["value"]

    monkeypatch.setattr(orbax, "_CHUNK_BYTES", 1 << 14)
    source = checkpoints.write_tiny(tmp_path / "source", hidden_size=512, num_hidden_layers=1)
    jaxgen.load(source, kernels="reference").save(tmp_path / "saved")
    tensors = open_checkpoint(tmp_path / "saved").tensors()
    for slices in (slice(128, 256), ALL), (ALL, slice(128, 256)):
        before = bytes_read()
        part = tensors.read("layers.0.out.weight", *slices)
        assert part.nbytes <= bytes_read() - before < 1.2 * part.nbytes


def test_a_save_replaces_a_save(tiny, copy):
    (copy / "notes.txt").write_text("mine")
    tiny.save(copy)
    assert sorted(os.listdir(copy)) == ["config.json", "notes.txt", "save_2"]
    assert_same(jaxgen.load(copy, dtype="float32").model, tiny.model)


def test_an_interrupted_save_leaves_the_old_one(tiny, copy, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = contents(copy)
    with monkeypatch.context() as patch:
        patch.setattr(FilesHandler, "finalize", interrupt)  # by then every array is written
        for folder in copy, tmp_path / "new":
            with pytest.raises(KeyboardInterrupt):
                tiny.save(folder)
    assert contents(copy).items() > before.items()
    assert jaxgen.load(copy, kernels="reference").model.config.family == "gemma3_text"
    with pytest.raises(jaxgen.CheckpointError, match="no finished save"):
        jaxgen.load(tmp_path / "new")
    for folder in copy, tmp_path / "new":
        tiny.save(folder)
        assert len(os.listdir(folder)) == 2


def test_other_folders_are_left_alone(tiny, tiny_folder, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for place in tiny_folder, tmp_path, tmp_path / "notes.txt":
        before = contents(tiny_folder) | contents(tmp_path)
        with pytest.raises(jaxgen.CheckpointError, match="not a saved model"):
            tiny.save(place)
        assert contents(tiny_folder) | contents(tmp_path) == before
    for place in "", "s3://bucket/model", tmp_path / "notes.txt/model":
        with pytest.raises(jaxgen.CheckpointError, match=r"neither a folder|Cannot save"):
            tiny.save(place)


def test_what_would_not_open_is_not_saved(tiny, copy):
    before, model = contents(copy), tiny.model.replace(layers=tiny.model.layers[:1])
    with pytest.raises(ValueError, match=r"lack layers\.1"):
        saved.save(copy, model, tiny.tokenizer, tiny.recommended)
    assert contents(copy) == before


def largest(folder):
    return max(folder.rglob("ocdbt.process_0/d/*"), key=lambda file: file.stat().st_size)


def edit(*keys, to):
    def damage(folder):
        path = folder / "save_1/about/model.json"
        place = description = json.loads(path.read_text())
        for key in keys[:-1]:
            place = place[key]
        place[keys[-1]] = to
        path.write_text(json.dumps(description))

    return damage


DAMAGE = {
    "version 99.*Upgrade": edit("version", to=99),
    "version cannot be": edit("version", to="one"),
    "experts, which may need a newer": edit("config", "experts", to=8),
    "heads cannot be -4": edit("config", "heads", to=-4),
    "activation cannot be": edit("config", "activation", to="relu"),
    "entry for every layer": edit("config", "rotations", to=[0]),
    "configuration implies": edit("config", "hidden_width", to=1 << 40),
    "top_k": edit("recommended", "top_k", to=-5),
    "bits cannot be 3": edit("tensors", "head.weight", "bits", to=3),
    "head.weight.values is": edit("tensors", "head.weight", "shape", to=[1 << 30, 1 << 20]),
    "has two axes": edit("tensors", "head.weight", "shape", to=[64]),
    "extra.values cannot be read": edit("tensors", "extra", to={"shape": [1]}),
    "not valid JSON": lambda folder: os.truncate(folder / "save_1/about/model.json", 99),
    "model.json: it is missing": lambda folder: (folder / "save_1/about/model.json").unlink(),
    "cut short": lambda folder: os.truncate(largest(folder), largest(folder).stat().st_size // 2),
    "cannot be read": lambda folder: largest(folder).unlink(),
    "damaged": lambda folder: shutil.rmtree(folder / "save_1/weights"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage(copy, message):
    DAMAGE[message](copy)
    with pytest.raises(jaxgen.CheckpointError, match=message):
        jaxgen.load(copy, kernels="reference")


def test_a_buckets_address_is_passed_on(copy, monkeypatch):
    """A folder stands in for the bucket."""
    asked, real = [], epath.Path
    monkeypatch.setattr(epath, "Path", lambda path: asked.append(path) or real(copy))
    monkeypatch.setattr(saved, "is_bucket", lambda location: True)
    lm = jaxgen.load("gs://bucket/model", kernels="reference")
    assert asked[0] == "gs://bucket/model"
    assert lm.tokenizer.has_chat_template
    assert saved.destination("gs://bucket/other") == real(copy)
    assert asked[-1] == "gs://bucket/other"


def test_from_the_hub(copy, tmp_path, monkeypatch):
    """Its cache holds links to the files, and a tokenizer needs none of the weights."""
    snapshot = tmp_path / "snapshot"

    def download(_, name, revision):
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        if not (snapshot / name).exists():
            (snapshot / name).symlink_to(copy / name)
        return str(snapshot / name)

    names = [file.relative_to(copy).as_posix() for file in contents(copy)]
    monkeypatch.setenv("JAXGEN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, revision: names)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert jaxgen.load_tokenizer("owner/saved").has_chat_template
    assert not (snapshot / "save_1/weights").exists()
    checkpoint = open_checkpoint("owner/saved")
    assert checkpoint.tensors().read("head.weight").bits == 4
    assert sum(file.stat().st_size for file in checkpoint.files()) > largest(copy).stat().st_size


HOST = """
import sys, jax
source, folder, port, index = sys.argv[1:]
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address
)
import jaxgen
lm = jaxgen.load(source, kernels="reference")
for _ in range(2):
    lm.save(folder)
    jaxgen.load(folder, kernels="reference")
"""


@pytest.mark.slow
def test_two_hosts(tiny_folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = sys.executable, "-c", HOST, tiny_folder, tmp_path, str(port)
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    hosts = [subprocess.Popen([*command, index], env=environment) for index in "01"]
    try:
        assert [host.wait(120) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    assert sorted(os.listdir(tmp_path)) == ["config.json", "save_2"]
    models = (jaxgen.load(folder, kernels="reference").model for folder in (tmp_path, tiny_folder))
    assert_same(*models)
