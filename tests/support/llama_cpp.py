"""Making GGUF files with llama.cpp's own tools, and rewriting them with the `gguf` package.

LLAMA_CPP names a checkout of llama.cpp. `llama-quantize` is taken from its build/bin, or else from PATH.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np

from support.needs import need

# Runs the converter for each list of arguments. It knows tokenizers by a hash, and the tests' tiny ones are not listed.
_CONVERT_EACH = """
import json, sys
sys.path.insert(0, sys.argv[1])
import convert_hf_to_gguf
from conversion import base, gemma
base.TextModel.get_vocab_base_pre = lambda *_: "default"
gemma.Gemma4Model.set_vocab = base.TextModel._set_vocab_gpt2
for arguments in json.loads(sys.argv[2]):
    sys.argv[1:] = arguments
    convert_hf_to_gguf.main()
"""


def source():
    folder = Path(os.environ.get("LLAMA_CPP", ""))
    need((folder / "convert_hf_to_gguf.py").exists(), "LLAMA_CPP, the path of a checkout of llama.cpp")
    return folder


def convert(*jobs):
    """Each job is a model's folder, the file to write, and the converter's options. One process does them all."""
    lists = [[str(folder), "--outfile", str(file), "--no-lazy", *options] for folder, file, *options in jobs]
    _run(sys.executable, "-c", _CONVERT_EACH, source(), json.dumps(lists))


def quantize(original, target, kind, *options):
    program = shutil.which("llama-quantize", path=f"{source()}/build/bin:{os.environ['PATH']}")
    need(program, "llama-quantize")
    _run(program, *options, original, target, kind, "1")


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-1500:]


def write(path, architecture, tensors, metadata=(), **options):
    """`tensors` has float arrays, or a type and its bytes. `options` are `GGUFWriter`'s, such as those that split."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in dict(metadata).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rewrite(original, target, change=lambda tensors: tensors):
    """Write `change(tensors)` with the original's metadata. The tensors are dequantized to float32 first."""
    reader = gguf.GGUFReader(original)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {x.name: np.array(gguf.quants.dequantize(x.data, x.tensor_type)) for x in reader.tensors}
    write(target, metadata.pop("general.architecture"), change(tensors), metadata)
