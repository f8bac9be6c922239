"""Writes converted.json: what llama.cpp's converter makes of the tiny checkpoints.

    PYTHONPATH=CHECKOUT:CHECKOUT/gguf-py python tests/support/make_converted.py

CHECKOUT is llama.cpp. It needs PyTorch and transformers.
The converter knows no tiny tokenizer, so it is given none.
"""

import json
import tempfile
from pathlib import Path
from unittest import mock

import conversion
import gguf
import gguf_files
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES


def record(config, folder):
    name, path = CLASSES[config["model_type"]], folder / "model.gguf"
    gguf_files.write_original(folder, config | {"architectures": [name]})
    converter = conversion.get_model_class(name)
    with mock.patch.object(converter, "set_vocab"):
        converter(folder, gguf.LlamaFileType.ALL_F32, path).write()

    file = gguf.GGUFReader(path)
    wanted = "general.architecture", file.fields["general.architecture"].contents()
    tensors = {tensor.name: tensor.data for tensor in file.tensors}
    rope = {name: tensors.pop(name).tolist() for name in list(tensors) if name.startswith("rope")}
    return {
        "metadata": {
            key: it.contents() for key, it in file.fields.items() if key.startswith(wanted)
        },
        "rope": rope,
        "checksums": {name: gguf_files.checksum(tensor) for name, tensor in tensors.items()},
    }


if __name__ == "__main__":
    lines = []
    for name, config in gguf_files.CONFIGS.items():
        with tempfile.TemporaryDirectory() as folder:
            lines.append(f'"{name}": {json.dumps(record(config, Path(folder)))}')
    gguf_files.RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
