"""Pictures and PDFs for the examples to use when they are given no file."""

from pathlib import Path

from PIL import Image, ImageDraw


def circle(colour: str, across: float = 0.5) -> Image.Image:
    """A circle on white. `across` is the position of its centre, as a fraction of the width."""
    image = Image.new("RGB", (640, 320), "white")
    ImageDraw.Draw(image).circle((image.width * across, image.height / 2), 100, colour)
    return image


def page(text: str) -> Image.Image:
    image = Image.new("RGB", (612, 792), "white")
    ImageDraw.Draw(image).text((72, 72), text, "black", font_size=24, spacing=12)
    return image


def write_pdfs(folder: Path) -> Path:
    """Two PDFs, with three pages between them."""
    cleaning = page("Cleaning\nWipe the lens with a dry cloth.")
    battery = page("Battery\nA full charge gives 14 hours of use.")
    cleaning.save(folder / "manual.pdf", save_all=True, append_images=[battery])
    page("Invoice 1042\nTotal: 389 euros, due on 1 March.").save(folder / "invoice.pdf")
    return folder
