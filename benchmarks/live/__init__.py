"""The `live` part: a session's first token, its steady rate of frames, and its memory."""

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
