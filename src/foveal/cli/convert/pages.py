"""What is known of a page once it has been read, and the blocks that it is written as."""

from dataclasses import dataclass

Box = tuple[float, float, float, float]  # Left, top, right and bottom, as shares of the picture's width and height.


@dataclass(frozen=True, slots=True)
class Transcript:
    """The model's own output for a page, or for the band of it from `top` to `bottom`."""

    text: str
    top: float = 0
    bottom: float = 1


@dataclass(frozen=True, slots=True)
class Page:
    transcripts: tuple[Transcript, ...] = ()
    failure: str = ""  # Why the transcripts are not the whole page, in a sentence or two.
    text_layer: str = ""  # For a page that failed, the part of the PDF's own text that the transcripts lack.


@dataclass(frozen=True, slots=True)
class PageBlock:
    """A paragraph, a heading, a table or the like. `text` is Markdown or HTML, whichever was asked for."""

    label: str
    text: str
    box: Box | None = None
