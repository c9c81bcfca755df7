from benchmarks.host.__main__ import main


def test_every_step_is_overlapped_whether_or_not_it_holds_a_chunk(capsys):
    main(["--streams", "64", "--context", "40", "--rounds", "1", "--steps", "40"])
    lines = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if "| This tree |" in line]
    assert [load.partition(",")[0] for load, *_ in lines] == ["Decode"] * 2 + ["Steady arrivals"] * 2
    for load, _, milliseconds, with_chunk, overlapped in lines:
        assert (float(milliseconds) > 0, with_chunk != "0%", overlapped) == (True, "arrivals" in load, "100%")
