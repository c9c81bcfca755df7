"""`foveal batch --table`, and which answers count as good."""

import csv
import json

import openpyxl
import pytest
from pydantic import BaseModel

from foveal.cli.batch.schemas import schema_of
from foveal.cli.batch.spreadsheet import write_spreadsheet
from foveal.cli.errors import CommandError
from support import pdfs
from support.batch_runs import completion, csv_rows, request
from support.images import noise

LAST = ("answer", "status", "problem", "input")
TOTAL = {"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}


class Address(BaseModel):
    zip: str


class Shop(BaseModel):
    name: str
    address: Address | None = None
    owner: "Shop | None" = None


class Receipt(BaseModel):
    shop: Shop
    total: float
    paid: bool = False
    items: list[Address] = []


def response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def sheet_rows(path):
    return list(openpyxl.load_workbook(path).active.values)


@pytest.fixture
def table(batch, scripted, tmp_path):
    """Runs a batch file of (answer, schema) pairs, and gives the rows of its workbook."""

    def run(*pairs):
        formats = [{"response_format": response_format(schema)} if schema else {} for _, schema in pairs]
        batch.write(*(request(index, prompt=pair[0], **formats[index]) for index, pair in enumerate(pairs)))
        scripted.answer = lambda body: completion(body["prompt"])
        done = batch.run(scripted, "--table", path := tmp_path / "table.xlsx")
        assert done.failure is None
        run.err = done.err
        return sheet_rows(path)

    return run


def test_a_real_servers_answers_are_cut_then_redone_into_rows_in_the_inputs_order(batch, folder, tiny_stack, tmp_path):
    (folder / "b.pdf").write_bytes(pdfs.numbered(2, size=(144, 144)))
    (folder / "c.png").touch()
    fields = {"total": {"enum": [12.5]}, "code": {"enum": ["007"]}}
    schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    path = tmp_path / "totals.xlsx"
    flags = "--prompt", "What?", "--detail", "low", "--schema", json.dumps(schema), "--table", path
    assert "0 answered, 4 cut short, 1 failed." in batch.run(tiny_stack, *flags, "--max-tokens", 2).err
    assert [row[4] for row in sheet_rows(path)[1:]] == ["cut", "cut", "cut", "failed", "cut"]
    assert "4 answered, 1 failed." in batch.run(tiny_stack, *flags, "--max-tokens", 64, "--redo").err
    assert [row[:5] for row in sheet_rows(path)] == [
        ("custom_id", "total", "code", "answer", "status"),
        ("a.png", 12.5, "007", None, "ok"),
        ("b.pdf#page=1", 12.5, "007", None, "ok"),
        ("b.pdf#page=2", 12.5, "007", None, "ok"),
        ("c.png", None, None, None, "failed"),
        ("inner/no suffix", 12.5, "007", None, "ok"),
    ]


def test_each_wire_formats_text_cut_and_schema_are_read(batch, tiny_stack, tmp_path):
    schema = TOTAL | {"properties": {"total": {"const": 7}}, "additionalProperties": False}
    messages = [{"role": "user", "content": "Total?"}]
    form = {"type": "json_schema", "schema": schema}
    routes = [
        ("/v1/chat/completions", "max_tokens", {"messages": messages, "response_format": response_format(schema)}),
        ("/v1/completions", "max_tokens", {"prompt": "Total?", "structured_outputs": {"json": json.dumps(schema)}}),
        ("/v1/messages", "max_tokens", {"messages": messages, "output_config": {"format": form}}),
        ("/v1/responses", "max_output_tokens", {"input": messages, "text": {"format": form | {"name": "total"}}}),
    ]
    lines = [request(f"{url} {n}", url, **body, **{limit: n}) for url, limit, body in routes for n in (1, 32)]
    batch.write(*lines, request("count", "/tokenize", prompt="Total?"))
    batch.run(tiny_stack, "--table", path := tmp_path / "table.csv")
    *rows, count = csv_rows(path)
    assert [(row["total"], row["status"]) for row in rows] == [("", "cut"), ("7", "ok")] * 4
    assert json.loads(count["answer"]) == batch.answers["count"]


def test_a_finished_output_gives_its_table_without_a_server(batch, folder, scripted, tmp_path):
    noise(8, 8).save(folder / "=1+1\x1b.png")
    scripted.answer = lambda _: completion(" A cat.")
    batch.run(scripted, "--prompt", "What?")
    (folder / "z.png").touch()  # Its error needs no server either.
    scripted.healthy = False
    assert batch.run(scripted, "--prompt", "What?", "--table", path := tmp_path / "table.CSV").failure is None
    assert path.read_bytes().startswith(b'\xef\xbb\xbf"custom_id","answer","status","problem","input"\r\n')
    assert [(row["custom_id"], row["answer"]) for row in csv_rows(path)] == [
        ("'=1+1\\x1b.png", "A cat."),
        ("a.png", "A cat."),
        ("inner/no suffix", "A cat."),
        ("z.png", ""),
    ]


def test_items_that_the_server_never_answered_are_pending(batch, scripted, tmp_path):
    batch.write(*map(request, ["503", "200"]))
    scripted.answer = lambda body: completion("Yes") if body["prompt"] == "200" else (503, {})
    assert batch.run(scripted, "--table", path := tmp_path / "table.csv").failure
    assert [row["status"] for row in csv_rows(path)] == ["pending", "ok"]


def test_nested_objects_are_columns_and_arrays_are_json(table):
    full = {"shop": {"name": "Café", "address": {"zip": "01234"}}, "total": 3.5, "paid": True, "items": [{"zip": "é"}]}
    sparse = {"shop": {"name": "Bar", "address": None, "owner": {"name": "Big"}}, "total": -2}
    extra = json.dumps({"shop": {"name": "Inn", "stars": 3}, "total": 0})
    schema = Receipt.model_json_schema()
    header, *rows = table((json.dumps(full), schema), (json.dumps(sparse), schema), (extra, schema))
    assert header == ("custom_id", "shop.name", "shop.address.zip", "shop.owner", "total", "paid", "items", *LAST)
    assert [row[:-2] for row in rows] == [
        (0, "Café", "01234", None, 3.5, True, '[{"zip": "é"}]', None, "ok"),
        (1, "Bar", None, '{"name": "Big"}', -2, None, None, None, "ok"),
        (2, "Inn", None, None, 0, None, None, extra, "ok"),
    ]


def test_each_line_has_its_own_schema_and_names_never_collide(table):
    theirs = {"properties": {"Status": {}, "custom_id": {}, "a.b": {}, "a": {"properties": {"b": {}}}}}
    answer = json.dumps({"Status": "paid", "custom_id": "x", "a.b": 1, "a": {"b": 2}})
    header, *rows = table((answer, theirs), ('{"total": 5}', TOTAL), ("Words.", None), ("[1]", {"type": "array"}))
    assert header[:-2] == ("_custom_id", "Status", "custom_id", "a.b", "_a.b", "total", "answer", "_status")
    assert [row[:-2] for row in rows] == [
        (0, "paid", "x", 1, 2, None, None, "ok"),
        (1, None, None, None, None, 5, None, "ok"),
        (2, None, None, None, None, None, "Words.", "ok"),
        (3, None, None, None, None, None, "[1]", "ok"),
    ]


def test_an_answer_that_does_not_fit_is_named_marked_and_redone(table, batch, scripted):
    answers = '{"total": "5"}', "{}", '{"total": NaN}', '{"total": 5'
    _, *rows = table(*((answer, TOTAL) for answer in answers))
    assert [row[1:4] for row in rows] == [(None if i else "5", answer, "invalid") for i, answer in enumerate(answers)]
    assert rows[0][4] == "Does not fit the schema (At $.total, '5' is not of type 'number')"
    assert f"{rows[0][4]}: 0\n" in table.err
    assert "Does not fit the schema (It is not JSON): 2, 3\n" in table.err
    assert "0 answered, 4 not fitting the schema, 0 failed." in table.err
    scripted.answer = lambda _: completion('{"total": 5}')
    assert batch.run(scripted, "--redo").err.endswith("4 answered, 0 failed.\n")


@pytest.mark.parametrize(
    ("schema", "answer", "fits"),
    [
        ({"multipleOf": 0.01}, "19.99", True),
        ({"multipleOf": 0.01}, "19.999", False),
        ({"pattern": r"^\p{L}+$"}, '"é"', True),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"type": "string"}]}, "[1]", False),
        ({"$ref": "#"}, "1", True),
    ],
)
def test_an_answer_is_not_blamed_for_the_validators_limits(schema, answer, fits):
    assert (not schema_of({"response_format": response_format(schema)}).misfit(answer)) == fits


def test_a_reference_to_a_url_is_not_fetched(scripted):
    fetched = []
    scripted.verify_request = lambda *_: fetched.append(True)
    schema = schema_of({"response_format": response_format({"$ref": scripted.url})})
    assert (schema.misfit("1"), schema.fields, fetched) == ("", (), [])


CONVERTED = ["=1+1", "+49 30", "-x", "@A1", " \t=1", "'q", "007", "1E5", "12.50", "3/4", "1" * 20, "MARCH1", "TRUE"]
PLAIN = ["Café 猫", 'a,"b"\nc', "2024-01-05", "Market 5", "#N/A", "e"]


def test_text_stays_text_in_a_workbook(tmp_path):
    others = ["a\x00\x1b\ud83d\uffff", "_x0041_", 10**15, 1e999, 10**15 - 1, -1.5, True]
    write_spreadsheet(path := tmp_path / "table.xlsx", [CONVERTED + PLAIN, others])
    texts, row = openpyxl.load_workbook(path).active.rows
    assert [(cell.value, cell.data_type) for cell in texts] == [(text, "s") for text in CONVERTED + PLAIN]
    # openpyxl does not undo the escape of an underscore, as Excel does.
    escaped = [r"a\x00\x1b\ud83d\uffff", "_x005F_x0041_", str(10**15), "inf"]
    assert [cell.value for cell in row[: len(others)]] == [*escaped, *others[-3:]]


def test_text_stays_text_in_a_csv_file(tmp_path):
    write_spreadsheet(path := tmp_path / "table.csv", [CONVERTED, PLAIN, [-1.5, 7, True, None, "\r=1\x00\ud83d"]])
    with path.open(encoding="utf-8-sig", newline="") as file:
        converted, plain, others = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert (converted, plain) == (["'" + text for text in CONVERTED], PLAIN)
    assert others == [-1.5, 7, "true", "", r"'=1\x00\ud83d"]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_a_cell_past_excels_limit_is_shortened_and_says_so(tmp_path, suffix):
    write_spreadsheet(path := tmp_path / f"table{suffix}", [["a", "b"], ["😀" * 20_000, "x" * 32_767]])
    long, longest_whole = csv_rows(path)[0].values() if suffix == ".csv" else sheet_rows(path)[1]
    assert (long.startswith("😀" * 16_000), "[shortened" in long, longest_whole) == (True, True, "x" * 32_767)
    assert len(long.encode("utf-16-le")) <= 2 * 32_767


def test_a_table_that_cannot_be_written_leaves_the_earlier_one(tmp_path):
    (path := tmp_path / "table.xlsx").write_text("Earlier")
    with pytest.raises(CommandError, match=r"Give --table a \.csv"):
        write_spreadsheet(path, [[1] * 16_385])
    assert (path.read_text(), list(tmp_path.iterdir())) == ("Earlier", [path])


@pytest.mark.parametrize(
    ("name", "cause"),
    [("table.xls", ".csv or .xlsx"), ("no/table.csv", "folder that exists"), ("out.csv", "overwrite")],
)
def test_a_bad_table_name_is_refused_before_any_item_runs(batch, scripted, tmp_path, name, cause):
    batch.fill(1)
    batch.output = tmp_path / "out.csv"
    done = batch.run(scripted, "--table", tmp_path / name)
    assert (cause in f"{done.err}{done.failure}", scripted.bodies) == (True, [])
