"""How each server is started: at its fastest for this CPU, on loopback, and with nothing reported to anyone."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.client import HOST

NAMES = {
    "foveal": "Foveal",
    "llama": "llama.cpp",
    "vllm": "vLLM",
    "transformers": "transformers serve",
    "openvino": "OpenVINO",
    "foveal-int8": "Foveal int8",
    "llama-q8": "llama.cpp Q8_0",
    "foveal-int4": "Foveal int4",
    "llama-q4": "llama.cpp Q4_K_M",
    "openvino-int4": "OpenVINO int4",
    "baseline": "Foveal baseline",
}
GGUF_TYPES = {"llama-q8": "q8_0", "llama-q4": "q4_k_m"}
CONTEXT, STREAMS = 8192, 16
_LONG_SLOT = 4608  # Just large enough for the long prompt and its answer.
_LLAMA_CACHE_BYTES = 5 * 2**30
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
_NO_RESTART: dict[str, str | None] = {"restart": None}


@dataclass(frozen=True, slots=True)
class Entrant:
    key: str
    command: list[str | Path]  # Without --host and --port. Each Path must exist.
    note: str  # For the report.
    environment: dict[str, str] = field(default_factory=dict)
    endless: dict[str, Any] = field(default_factory=lambda: {"ignore_eos": True})
    most_rounds: int = sys.maxsize
    flags_for: dict[str, list[str]] = field(default_factory=dict)  # By workload, where more flags make it faster.
    instead: dict[str, str | None] = field(default_factory=dict)  # By workload: another to run in its place, or none.

    @property
    def missing(self) -> Path | None:
        return next((word for word in self.command if isinstance(word, Path) and not word.exists()), None)


@dataclass(frozen=True, slots=True)
class Setup:
    model: str
    folder: Path  # The model's folder.
    flags: list[str]  # For `foveal serve`.
    peers: Path
    out: Path
    rounds: int
    limit: float  # The timeout of one request, in seconds.
    entrants: Sequence[str] = ()
    workloads: Sequence[str] = ()
    token_bytes: int = 0  # One token's keys and values in 16 bits, if they are known.
    # For the `documents` part.
    rows: Sequence[str] = ()
    pages: int = 20
    memory_pages: int = 500
    page_limit: float = 240  # A converter's time limit, in seconds for each page.
    frames: int = 2000  # For the `live` part's long session.

    def entrant(self, key: str) -> Entrant:
        return {
            "foveal": self.foveal("foveal"),
            "llama": self._llama("llama", sixteen_bits()),
            "vllm": self._vllm(),
            "transformers": self._transformers(),
            "openvino": self._openvino("openvino", "fp16"),
            "foveal-int8": self.foveal("foveal-int8", "--quantization", "int8"),
            "llama-q8": self._llama("llama-q8", GGUF_TYPES["llama-q8"]),
            "foveal-int4": self.foveal("foveal-int4", "--quantization", "int4"),
            "llama-q4": self._llama("llama-q4", GGUF_TYPES["llama-q4"]),
            "openvino-int4": self._openvino("openvino-int4", "int4"),
            "baseline": self._baseline(),
        }[key]

    def foveal(self, key: str, *more: str) -> Entrant:
        flags = [*self.flags, *more]
        command = [sys.executable, "-m", "foveal", "serve", str(self.folder), "--device", "cpu"]
        return Entrant(key, [*command, *flags], " ".join(flags) or "default flags")

    def _baseline(self) -> Entrant:
        """Another version of Foveal, with the same flags."""
        command: list[str | Path] = [self.peers / "baseline/bin/foveal", "serve", self.folder, "--device", "cpu"]
        return Entrant("baseline", [*command, *self.flags], "another version, with the same flags")

    def _llama(self, key: str, kind: str) -> Entrant:
        (decoder, tower), threads = gguf_files(self.peers, self.model, kind), len(_cores())
        # A KV cache for each stream is faster than a unified one. It fills them all at once, so their sum is bounded.
        slot = min(_LONG_SLOT, _LLAMA_CACHE_BYTES // STREAMS // max(self.token_bytes, 1) // 256 * 256)
        flags = f"-np {STREAMS} -c {STREAMS * slot} --no-kv-unified -t {threads} -tb {threads}"
        program = self.peers / "llama.cpp/build/bin/llama-server"
        command: list[str | Path] = [program, "-m", decoder, "--mmproj", tower, *flags.split(), "--offline"]
        more = {
            # Its flash attention wins on images and on many streams, and loses on one long stream.
            "context": f"-fa off -np 1 -c {_LONG_SLOT}",
            # Filling a large KV cache would delay its start, so it gets one context: the least that Foveal has.
            "restart": f"--kv-unified -c {CONTEXT}",
        }
        others = "".join(f"; for `{name}`, another server with {more[name]}" for name in more if name in self.workloads)
        note = f"{kind.upper()}, {tower.stem}, {flags}{others}"
        return Entrant(key, command, note, flags_for={name: text.split() for name, text in more.items()})

    def _vllm(self) -> Entrant:
        flags = f"--dtype {fastest_dtype()} --max-model-len {CONTEXT} --max-num-seqs {STREAMS} --enable-prefix-caching"
        environment = OFFLINE | {
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, _cores())),
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": HOST,
            "GLOO_SOCKET_IFNAME": "lo",
        }
        command: list[str | Path] = [self.peers / "vllm/bin/vllm", "serve", self.folder, *flags.split()]
        return Entrant("vllm", command, f"{flags}; vllm-cpu, a third party's build", environment, instead=_NO_RESTART)

    def _transformers(self) -> Entrant:
        flags = f"--dtype {fastest_dtype()} --device cpu"
        program = self.peers / "transformers/bin/transformers"
        # This server has no `ignore_eos`, so set EOS to a token that the model never generates.
        endless = {"generation_config": json.dumps({"eos_token_id": 0, "do_sample": False})}
        note = f"{flags}; one round only, since it takes minutes"
        command: list[str | Path] = [program, "serve", self.folder, *flags.split()]
        return Entrant("transformers", command, note, OFFLINE, endless, 1, instead=_NO_RESTART)

    def _openvino(self, key: str, kind: str) -> Entrant:
        program, script = self.peers / "openvino/bin/python", Path(__file__).with_name("openvino_server.py")
        command: list[str | Path] = [program, "-P", script, self.openvino_folder(kind), "--threads", str(len(_cores()))]
        # PyTorch's idle threads would spin on OpenVINO's cores. Its telemetry is off where CI is set.
        environment = OFFLINE | {"OMP_NUM_THREADS": "1", "CI": "true"}
        # The wrapper has no cache and no scheduler, so the other workloads would time it and not OpenVINO.
        instead = _NO_RESTART | {"photo": "image", "screenshot": None, "pause": None}
        note = f"{kind} weights, optimum-intel behind openvino_server.py"
        return Entrant(key, command, note, environment, instead=instead)

    def openvino_folder(self, kind: str) -> Path:
        return self.peers / "ir" / Path(self.model).name / kind


def default_peers() -> Path:
    return Path(os.environ.get("FOVEAL_BENCH_PEERS") or Path.home() / ".cache/foveal/peers")


def gguf_files(peers: Path, model: str, kind: str) -> tuple[Path, Path]:
    """The decoder and the tower. Q4_K_M has no tower of its own, and llama.cpp runs 16 bits faster than Q8_0."""
    folder = peers / "gguf" / Path(model).name
    return folder / f"{kind}.gguf", folder / f"mmproj-{sixteen_bits() if kind == 'q4_k_m' else kind}.gguf"


def sixteen_bits() -> str:
    """The 16-bit GGUF type that is faster on this CPU."""
    return "bf16" if has_bfloat16() else "f16"


def cpu_fact(name: str) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")


def has_vnni() -> bool:
    return bool({"avx512_vnni", "avx_vnni"} & {*cpu_fact("flags").split()})


def has_bfloat16() -> bool:
    return bool({"avx512_bf16", "bf16"} & {*cpu_fact("flags").split(), *cpu_fact("Features").split()})


def fastest_dtype() -> str:
    return "bfloat16" if has_bfloat16() else "float32"


def _cores() -> list[int]:
    """One logical CPU for each core that this process may use, as llama.cpp and vLLM both advise."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return sorted({Path(siblings.format(cpu)).read_text(): cpu for cpu in os.sched_getaffinity(0)}.values())
