"""The rows of the comparison with other servers, and whether Foveal meets its target in each."""

from dataclasses import dataclass, replace

from benchmarks.client import TOO_SLOW
from benchmarks.entrants import NAMES, has_bfloat16, has_vnni
from benchmarks.results import Results, Verdict
from benchmarks.work import Work

PEERS = ("llama", "vllm", "transformers", "openvino")
_PEERS_IN_4_BITS = ("llama-q4", "openvino-int4")
QUANTIZED = ("foveal-int8", "llama-q8", "foveal-int4", *_PEERS_IN_4_BITS)
_MOST_OVERHEAD_GB = 1.2
_FLOOR_MARGIN, _MEMORY_SHARE, _MOST_WAIT, _READY_SECONDS = 1.15, 0.8, 2.2, 15
# The targets for a model with recurrent layers.
_HYBRID_FLOOR_MARGIN, _HYBRID_MEMORY_SHARE, _HYBRID_QUESTION_SHARE = 1.3, 0.75, 0.03
_HYBRID_LEADS = ("new_image", "another_question", "one_stream", "many_streams")


@dataclass(frozen=True, slots=True)
class Row:
    figure: str
    label: str
    unit: str
    lead: float | None = None  # How many times better than the best peer Foveal is meant to be.


ROWS = (
    Row("new_image", "New image, first token", "s", 1.5),
    Row("another_question", "Another question on it", "s", 1.5),
    Row("moved_image", "Same image after other text", "s", 1.1),
    Row("changed_region", "One region changed", "s", 4),
    Row("one_stream", "One stream", "tokens/s", 1.25),
    Row("many_streams", "16 streams", "tokens/s", 2),
    Row("long_context", "One stream at 4,000 tokens", "tokens/s", 1),
    Row("pause", "Longest pause beside an image", "s", 10),
    Row("busy_image", "That image's first token", "s"),
)
RESTART_ROWS = (
    Row("ready_again", "Ready, from the second start on", "s"),
    Row("first_answer", "That start, and a first token", "s"),
)
_ROW_OF = {row.figure: row for row in ROWS}


def lead(results: Results, row: Row, ours: str, peers: tuple[str, ...]) -> tuple[float, str] | None:
    """How many times better our median is than the best peer's, and which peer that is."""
    own = results.median(ours, row.figure)
    theirs = [(value, peer) for peer in peers if (value := results.median(peer, row.figure))]
    if not own or not theirs:
        return None
    return min((value / own if row.unit == "s" else own / value, peer) for value, peer in theirs)


def step_bytes(results: Results, work: Work, who: str) -> float | None:
    """The weights that one of its decode steps reads. Of quantized experts, that share is not known."""
    if who not in QUANTIZED:
        return work.step_bytes
    return 1e9 * size if (size := results.median(who, "step_weights")) and not work.has_experts else None


def flop_floor(results: Results, work: Work, who: str) -> float | None:
    """The seconds of a new image's arithmetic. Quantized weights are multiplied at the 8-bit rate."""
    gemm = results.median("limits", "gemm")
    products = results.median("limits", "int8_gemm") if who in QUANTIZED else gemm
    if not (gemm and products and (tokens := results.median(who, "image_tokens"))):
        return None
    attention = work.attention_flops(tokens)
    return (attention / gemm + (work.prompt_flops(1, tokens) - attention) / products) / 1e9


def shares(results: Results, work: Work | None, who: str = "foveal") -> dict[str, float]:
    """For the figures that a limit of the machine bounds, the share of it that this entrant reaches."""
    found = {}
    if work and (floor := flop_floor(results, work, who)) and (seconds := results.median(who, "new_image")):
        found["new_image"] = floor / seconds
    memory, rate = results.median("limits", "memory"), results.median(who, "one_stream")
    if work and memory and rate and (size := step_bytes(results, work, who)):
        found["one_stream"] = rate * size / (memory * 1e9)
    return found


def race_verdicts(results: Results, work: Work | None) -> list[Verdict]:
    if work and work.state_size:
        return _hybrid_verdicts(results, work)
    verdicts = [_judge(results, row, shares(results, work)) for row in ROWS if row.lead]
    verdicts += _rival_verdicts(results, work)
    verdicts += [_against(results, row, "foveal-int8", ("llama-q8",), 1, f"int8: {row.label}") for row in ROWS]
    verdicts += _int4_verdicts(results, work)
    if ready := results.median("foveal", "ready"):
        verdicts.append(Verdict("Ready", f"under {_READY_SECONDS} s", f"{ready:.1f} s", ready < _READY_SECONDS))
    return [verdict for verdict in verdicts if verdict.measured]


def _rival_verdicts(results: Results, work: Work | None) -> list[Verdict]:
    """Higher targets, each against the one peer that is strongest at the workload, if that peer ran."""
    reached = shares(results, work)

    def versus(figure: str, peer: str, wanted: float) -> Verdict:
        row = _ROW_OF[figure]
        verdict = _against(results, row, "foveal", (peer,), wanted, f"{row.label}, against {NAMES[peer]}")
        return verdict if results.of(peer, figure) else replace(verdict, measured="")

    image = _or_near_the_floor(versus("new_image", "openvino", 1.5), results, "foveal", reached, 1.1)
    stream = _or_near_the_memory_limit(versus("one_stream", "llama", 1.3), results, "foveal", reached, 0.9)
    return [image, _only_with("bfloat16", has_bfloat16(), stream), versus("many_streams", "vllm", 2.2)]


def _int4_verdicts(results: Results, work: Work | None) -> list[Verdict]:
    ours = "foveal-int4"

    def versus(row: Row, peers: tuple[str, ...], wanted: float) -> Verdict:
        whom = NAMES[peers[0]] if len(peers) == 1 else "the best peer in 4 bits"
        return _against(results, row, ours, peers, wanted, f"int4: {row.label}, against {whom}")

    stream = versus(_ROW_OF["one_stream"], _PEERS_IN_4_BITS, 1.4)
    verdicts = [
        _or_near_the_memory_limit(stream, results, ours, shares(results, work, ours), 0.85),
        versus(_ROW_OF["many_streams"], _PEERS_IN_4_BITS, 3),
        versus(_ROW_OF["new_image"], ("openvino-int4",), 1),
        _only_with("VNNI", has_vnni(), versus(_ROW_OF["new_image"], ("llama-q4",), 4)),
        *(versus(row, ("llama-q4",), 1) for row in RESTART_ROWS),
    ]
    resident, kv_cache, weights = (results.median(ours, figure) for figure in ("resident", "kv_cache", "weights"))
    if resident and weights and kv_cache is not None:
        beyond = resident - kv_cache - weights
        target, measured = f"within {_MOST_OVERHEAD_GB} GB of the weights", f"{beyond:.2f} GB over {weights:.2f} GB"
        verdicts.append(Verdict("int4: Memory, less the KV cache", target, measured, beyond <= _MOST_OVERHEAD_GB))
    return verdicts


def _only_with(feature: str, present: bool, verdict: Verdict) -> Verdict:
    return replace(verdict, target=f"{verdict.target}, on a CPU with {feature}", met=verdict.met if present else None)


def _or_near_the_floor(plain: Verdict, results: Results, who: str, reached: dict[str, float], most: float) -> Verdict:
    if not (plain.measured and (share := reached.get("new_image"))) or results.failure(who, "new_image"):
        return plain
    target = f"{plain.target}, or at most {most}x the FLOP floor"
    return Verdict(
        plain.subject, target, f"{plain.measured}; {1 / share:.2f}x the floor", 1 / share <= most or plain.met
    )


def _or_near_the_memory_limit(
    plain: Verdict, results: Results, who: str, reached: dict[str, float], least: float
) -> Verdict:
    if not (plain.measured and (share := reached.get("one_stream"))) or results.failure(who, "one_stream"):
        return plain
    target = f"{plain.target}, or {least:.0%} of the memory limit"
    return Verdict(plain.subject, target, f"{plain.measured}; {share:.0%} of the limit", share >= least or plain.met)


def _hybrid_verdicts(results: Results, work: Work) -> list[Verdict]:
    """Here a limit and the peers are separate targets, and meeting one does not make up for the other."""
    reached = shares(results, work)
    bounds: dict[str, tuple[str, str, bool]] = {}
    if share := reached.get("new_image"):
        target = f"at most {_HYBRID_FLOOR_MARGIN}x the FLOP floor"
        bounds["new_image"] = target, f"{1 / share:.2f}x", 1 / share <= _HYBRID_FLOOR_MARGIN
    if (again := results.median("foveal", "another_question")) and (new := results.median("foveal", "new_image")):
        target = f"at most {_HYBRID_QUESTION_SHARE} of the new image's time"
        bounds["another_question"] = target, f"{again / new:.3f}", again / new <= _HYBRID_QUESTION_SHARE
    if share := reached.get("one_stream"):
        target = f"{_HYBRID_MEMORY_SHARE:.0%} of the memory limit"
        bounds["one_stream"] = target, f"{share:.0%}", share >= _HYBRID_MEMORY_SHARE
    verdicts = []
    for row in ROWS:
        if row.figure in bounds and not results.failure("foveal", row.figure):
            verdicts.append(Verdict(row.label, *bounds[row.figure]))
        if row.figure in _HYBRID_LEADS:
            verdicts.append(_against(results, row, "foveal", PEERS, 1, f"{row.label}, against the best peer"))
    return [verdict for verdict in verdicts if verdict.measured]


def _against(results: Results, row: Row, ours: str, peers: tuple[str, ...], wanted: float, subject: str) -> Verdict:
    """A round that we fail is a miss. A peer that fails one keeps the median of its others.

    A peer with no figure might have been the best, unless it was too slow to give one.
    """
    target = f"{wanted:g}x"
    if reason := results.failure(ours, row.figure):
        return Verdict(subject, target, reason, False)
    if found := lead(results, row, ours, peers):
        measured, met = f"{found[0]:.2f}x {NAMES[found[1]]}", found[0] >= wanted
        reasons = {peer: results.failure(peer, row.figure) for peer in peers if not results.of(peer, row.figure)}
        if met and (unknown := [NAMES[peer] for peer, why in reasons.items() if why and not why.startswith(TOO_SLOW)]):
            return Verdict(subject, target, f"{measured}; no figure for {' or '.join(unknown)}", None)
        return Verdict(subject, target, measured, met)
    return Verdict(subject, target, "no peer's figure" if results.of(ours, row.figure) else "", None)


def _judge(results: Results, row: Row, reached: dict[str, float]) -> Verdict:
    plain = _against(results, row, "foveal", PEERS, row.lead or 1, row.label)
    if row.figure == "new_image":
        return _or_near_the_floor(plain, results, "foveal", reached, _FLOOR_MARGIN)
    if row.figure == "one_stream":
        return _or_near_the_memory_limit(plain, results, "foveal", reached, _MEMORY_SHARE)
    target, measured, met = plain.target, plain.measured, plain.met
    if row.figure == "pause" and measured and not results.failure("foveal", row.figure):
        target += f", and the image waits at most {_MOST_WAIT}x as long as alone"
        busy, alone = results.median("foveal", "busy_image"), results.median("foveal", "new_image")
        if busy and alone:
            measured += f"; it waits {busy / alone:.2f}x"
            met = busy / alone <= _MOST_WAIT and met
        else:
            measured += "; not timed alone"
            met = None if met else met
    return Verdict(row.label, target, measured, met)
