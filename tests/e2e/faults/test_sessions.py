"""Live sessions whose services die."""

from support.realtime import frame, live, text


def test_a_session_outlives_every_llm_and_encoder_that_had_its_frames(fleet):
    with live(fleet) as session:
        names = [session.add(frame(seed)) for seed in range(200, 204)]
        for role in ("llm", "encoder"):
            for replica in fleet.replicas(role):
                replica.kill()
        names += [session.add(frame(204)), session.add(text("What is happening?"))]
        session.check_answer(fleet)
        assert session.held[:-1] == names
