from support import pdfs

ROWS = [["Item", "Count", "Price"], ["Apples", "12", "3.50"], ["Pears", "7", "4.25"], ["Plums", "30", "0.80"]]
SENTENCE = "The shop counted its fruit on Monday, and the table below gives the result."


def test_with_no_flags_granite_docling_reads_a_page_with_a_table(foveal, tmp_path, monkeypatch):
    def draw(canvas):
        canvas.setFont("Helvetica-Bold", 18)
        canvas.drawString(40, 200, "Weekly stock")
        canvas.setFont("Helvetica", 12)
        canvas.drawString(40, 170, SENTENCE)
        canvas.grid([40, 180, 320, 460], [140 - 24 * row for row in range(5)])
        for row, cells in enumerate(ROWS):
            for column, cell in enumerate(cells):
                canvas.drawString(48 + 140 * column, 124 - 24 * row, cell)

    (tmp_path / "stock.pdf").write_bytes(pdfs.pdf(draw, size=(500, 250)))
    monkeypatch.setenv("FOVEAL_MM_PROCESSOR_KWARGS", '{"longest_edge": 1024}')  # Three tiles in place of nine.
    done = foveal("convert", tmp_path / "stock.pdf", "-o", tmp_path / "out")
    assert done.failure is None, done.err
    text = (tmp_path / "out/stock.md").read_text()
    assert f"# Weekly stock\n\n{SENTENCE}\n" in text
    rows = [line.replace("|", " ").split() for line in text.splitlines() if line.startswith("| ")]
    assert rows == ROWS
