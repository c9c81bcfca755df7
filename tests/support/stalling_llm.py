"""`foveal llm`, but its engine hangs after a few tokens, so that a test can kill it at a known place in an answer."""

import threading

from foveal import cli
from foveal.checkpoint import import_transformers_without_torch

TOKENS_BEFORE_STALL = 5


def main():
    import_transformers_without_torch()  # As the command does, which saves seconds.
    from foveal.services.llm.engine import Engine

    step = Engine.step
    tokens = []

    def stalling_step(engine):
        if len(tokens) >= TOKENS_BEFORE_STALL:
            threading.Event().wait()
        outputs = step(engine)
        tokens.extend(token for _, output in outputs or () for token in output.token_ids)
        return outputs

    Engine.step = stalling_step
    cli.main()


if __name__ == "__main__":
    main()
