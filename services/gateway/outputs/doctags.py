"""DocTags, the markup in which docling's models write a page. Their tokenizers list its tags as special tokens.

Without its tags an answer loses its tables and its structure, and docling's own client asks to skip special tokens all
the same. So the tags count as text.
"""

import re

from tokenizers import Tokenizer

from foveal.formats.tokenizer import DecodingTokenizer

# Some tags, such as `<key_`, are left open for a number. The names that are excluded mark images and turns.
_TAG = re.compile(r"</?(?!image>|fake_token_|row_\d|end_of_)[a-z][a-z_\d]*[>_]")


def writes_doctags(tokenizer: DecodingTokenizer) -> bool:
    return isinstance(tokenizer, Tokenizer) and tokenizer.token_to_id("<doctag>") is not None


def tag_of(token: int, tokenizer: DecodingTokenizer) -> str:
    """The token's text if it is a tag, and otherwise nothing."""
    name = tokenizer.id_to_token(token) or ""
    return name if _TAG.fullmatch(name) else ""
