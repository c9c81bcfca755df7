import json
import re
import signal
import subprocess
import time

import numpy as np
import pytest

from support.live_peers import ScriptedRealtime, rtsp_camera
from support.stack import FOVEAL
from support.videos import numbered, sound_file, video_file

LINE = re.compile(r"\[([\d:.]+) \+(\d+\.\d\d)s\] (.*)")


@pytest.fixture
def realtime(monkeypatch):
    monkeypatch.setattr("foveal.cli.watch.command._RECONNECT_SECONDS", 0.01)
    scripted = ScriptedRealtime()
    yield scripted
    scripted.server.shutdown()


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Two seconds, in which each frame shows its number."""
    path = tmp_path_factory.mktemp("watch") / "clip.mp4"
    path.write_bytes(video_file([numbered(number) for number in range(20)], g="5"))
    return path


def answers(done):
    """The frames that each of the scripted server's answers was about."""
    return [json.loads(LINE.fullmatch(line)[3].removeprefix("\\x1b[2J ")) for line in done.out.splitlines()]


def error(event, kind, message):
    return json.dumps({"type": "error", "error": {"type": kind, "message": message, "event_id": event["event_id"]}})


def test_a_file_is_answered_by_a_real_server_with_default_flags(foveal, tiny_stack, clip):
    done = foveal("watch", clip, "What is this?", "--url", tiny_stack.url)
    assert done.failure is None
    assert [LINE.fullmatch(line)[1] for line in done.out.removesuffix("\n").split("\n")][-1] == "0:01.9"


def test_a_real_server_takes_the_key_and_is_asked_nothing_about_a_still_scene(foveal, keyed_gateway, tmp_path):
    (path := tmp_path / "still.mp4").write_bytes(video_file([numbered(5)] * 10))
    words = ("watch", path, "What is this?", "--url", keyed_gateway.root, "--max-tokens", 2, "--fps", 10)
    assert "needs a key" in foveal(*words).failure
    done = foveal(*words, "--api-key", "sesame", "--min-change", 0.05, "--frames", 1)
    assert (done.failure, done.out.count("\n")) == (None, 1)
    assert "temperature" in foveal(*words, "--api-key", "sesame", "--fields", '{"temperature": -1}').failure


def test_frames_are_low_in_detail_answers_are_greedy_and_old_frames_go(foveal, realtime, clip):
    done = foveal("watch", clip, "Which?", "--url", realtime.url, "--fps", 10, "--system", "Count.")
    assert done.failure is None
    settings = realtime.events[0]["session"]
    assert (settings["temperature"], settings["instructions"], settings["max_output_tokens"]) == (0, "Count.", 64)
    assert settings["reasoning"] == {"effort": "none"}
    assert {event["item"]["content"][0]["detail"] for event in realtime.sent("conversation.item.create")} == {"low"}
    assert max(map(len, answers(done))) == 4
    assert answers(done)[-1][-1] == 19
    for line, frames in zip(done.out.splitlines(), answers(done), strict=True):
        assert LINE.fullmatch(line)[1] == f"0:{frames[-1] / 10:04.1f}"


def test_a_slow_server_gets_fewer_frames_and_the_delay_shows_its_time(foveal, realtime, clip):
    realtime.intercept = lambda event, _: event["type"] == "conversation.item.create" and time.sleep(0.6)
    done = foveal("watch", clip, "Which?", "--url", realtime.url, "--fps", 10)
    assert len(realtime.sent("conversation.item.create")) <= 5
    assert answers(done)[-1][-1] == 19
    assert all(0.6 <= float(delay) < 3 for _, delay, _ in LINE.findall(done.out))


def test_questions_are_spaced_and_the_last_frame_still_gets_one(foveal, realtime, clip):
    done = foveal("watch", clip, "Which?", "--url", realtime.url, "--fps", 10, "--every", 60, "--frames", 1)
    assert answers(done)[1:] == [[19]]


def test_it_outlasts_a_failed_question_a_lost_connection_and_a_busy_server(foveal, realtime, clip):
    def intercept(event, socket):
        asked = len(realtime.sent("response.create")) if event["type"] == "response.create" else 0
        if asked == 1:
            socket.send(error(event, "server_error", "No LLM."))
        if asked == 2:
            socket.close(1012)
        return asked in (1, 2)

    realtime.intercept = intercept
    realtime.refusals = [None, 503, 429]
    done = foveal("watch", clip, "Which?", "--url", realtime.url, "--fps", 20)
    assert (done.failure, answers(done)[-1][-1]) == (None, 19)
    assert [line.split()[0] for line in done.err.splitlines()] == ["Watching", "No", "Lost", "Connected"]
    assert len(realtime.sent("session.update")) == 2


def test_what_cannot_work_is_one_line_with_its_remedy(foveal, realtime, clip, tmp_path):
    def failure(source):
        return foveal("watch", source, "Which?", "--url", realtime.url).failure

    (sound := tmp_path / "hum.wav").write_bytes(sound_file(np.zeros((1, 800), np.float32), 8000))
    assert "no video" in failure(sound)
    assert "gone.mp4 (No such file or directory). Give a video file" in failure(tmp_path / "gone.mp4")
    realtime.refusals = [404]
    assert "must pass WebSockets" in failure(clip)
    realtime.intercept = lambda event, socket: socket.send(error(event, "invalid_request_error", "Too long.")) or True
    assert failure(clip) == "foveal watch: Too long."
    realtime.cards = [{"id": "words", "modalities": []}]
    assert "words takes no images" in failure(clip)


def test_a_url_in_the_wrong_place_is_not_repeated(foveal):
    done = foveal("watch", "Who", "calls", "rtsp://me:hunter2@camera.test")
    assert "Put each in quotes" in done.err
    assert "hunter2" not in done.err


def test_a_stream_is_watched_until_ctrl_c(realtime):
    with rtsp_camera("me:hunter2") as camera:
        command = [FOVEAL, "watch", f"rtsp://me:hunter2@{camera.host}/live", "Which?", "--url", realtime.url]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            line = process.stdout.readline()
            process.send_signal(signal.SIGINT)
            _, said = process.communicate(timeout=30)
    assert re.fullmatch(r"\d\d:\d\d:\d\d", LINE.match(line)[1])
    assert (process.returncode, said) == (130, f"Watching rtsp://{camera.host}. Ctrl-C stops.\n")
