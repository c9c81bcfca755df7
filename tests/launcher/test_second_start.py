import os
import re

from support.images import image_part, noise, text_part
from support.stack import Stack


def test_a_second_start_quantizes_nothing_and_only_its_renderer_imports_transformers(tiny_vlm, tmp_path):
    messages = [{"role": "user", "content": [image_part(noise(64, 64)), text_part("What is this?")]}]
    flags = "--device", "cpu", "--quantization", "int4", "--cache-dir", tmp_path
    answers, logs = [], []
    for _ in range(2):
        with Stack(tiny_vlm.folder, *flags, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}) as stack:
            grammar = {"structured_outputs": {"regex": "[a-z]{40}"}}
            answers.append(stack.chat(messages, max_tokens=4, logprobs=True, extra_body=grammar).choices)
            logs.append(stack.stderr)
    assert answers[0] == answers[1]
    assert [log.count("Quantizing weights") for log in logs] == [2, 0]
    assert len(re.findall(r"\| +transformers$", logs[1], re.MULTILINE)) == 1
