"""`foveal convert`: documents to Markdown, HTML or JSON. Start reading at `command.py`."""
