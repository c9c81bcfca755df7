"""The `search` part: pages embedded a second, against batched `transformers` and vLLM."""

TEXT = "Describe the image."  # It follows each page.
