"""GGUF models, which llama.cpp's converter makes from a base model in transformers' format.

`locate.py` joins a model's GGUF files with its base model's small files in an ordinary folder, whose `gguf.json` holds
the files' headers. Services open that folder, so none of them parses a GGUF header. `layout.py` then says how each of
transformers' tensors is made from the files' tensors.
"""
