"""Choosing the device, dtype and back end, once, at start-up."""

import logging
from importlib.util import find_spec

import torch

from foveal.errors import StartupError
from foveal.kernels import cpu, driver
from foveal.kernels.cpu import amx
from foveal.kernels.reference import Kernels

log = logging.getLogger(__name__)


def choose_kernels(
    device: str = "auto", dtype: str = "auto", backend: str = "auto", quantization: str | None = None
) -> Kernels:
    """Choose the kernels. Call this on the thread that will run them, since it sets that thread's CUDA device."""
    target = _device(device)
    if target.type == "cuda":
        torch.cuda.set_device(target)  # Triton launches on this thread's current device.
        usable = ["triton"] if find_spec("triton") else []
    else:
        usable = [] if dtype == "float16" else list(cpu.libraries())
        if amx.LIBRARY in usable and dtype != "float32" and amx.is_available():
            usable.insert(0, "amx")
    if backend == "auto":
        backend = usable[0] if usable else "reference"
        if not usable:
            log.warning(
                "No fast kernels fit this device and dtype, so the slower reference runs. They need Triton on CUDA, "
                "and on a CPU float32 or bfloat16, g++ at the time that Foveal is installed, and AVX2 if it is x86."
            )
    elif backend not in (*usable, "reference"):
        raise StartupError(f"--kernels {backend} cannot run here. Choose from: {', '.join([*usable, 'reference'])}.")

    precision = _fastest_dtype(target, backend) if dtype == "auto" else getattr(torch, dtype)
    log.info("Using the %s kernels on %s in %s", backend, target, str(precision).removeprefix("torch."))
    kernels = _create(backend, target, precision)
    if quantization and backend == "reference":
        log.warning("The reference kernels do not have --quantization %s, so the model runs unquantized", quantization)
    else:
        kernels.quantization = quantization
    kernels.exact_inputs = dtype == "float32"
    return kernels


def _create(backend: str, device: torch.device, dtype: torch.dtype) -> Kernels:
    if backend == "triton":
        from foveal.kernels.triton import TritonKernels  # Triton is not installed everywhere.

        return TritonKernels(device, dtype)
    if backend == "amx":
        return amx.AmxKernels(amx.LIBRARY)
    return Kernels(device, dtype) if backend == "reference" else cpu.CpuKernels(backend, dtype)


def _device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device(name)
    problem = _cuda_problem()
    if name == "auto":
        if problem:
            log.warning("THE GPU IS NOT USED, and the model runs on the CPU. %s --device cpu silences this.", problem)
        if problem or not torch.cuda.is_available():
            return torch.device("cpu")
        name = "cuda"
    if problem and name.startswith("cuda"):
        raise StartupError(f"--device {name} cannot be used. {problem}")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    full_name = "cuda:0" if name == "cuda" else name
    if full_name not in gpus:
        raise StartupError(f"--device {name} is not on this machine. Choose from: {', '.join(['cpu', *gpus])}.")
    return torch.device(full_name)


def _cuda_problem() -> str | None:
    """Why torch cannot use this machine's GPUs. None if it can, or if there are none."""
    if torch.version.cuda and (too_old := driver.too_old_for(torch.version.cuda)):
        return too_old
    # torch.cuda.device_count asks NVML, which lists even GPUs on which CUDA cannot start.
    if torch.cuda.is_available() or not (driver.count_gpus() or torch.cuda.device_count()):
        return None
    if not torch.version.cuda:
        return "The installed torch was built without CUDA. Install a CUDA build."
    return (
        f"CUDA {torch.version.cuda} cannot start with this NVIDIA driver. Check that nvidia-smi works, "
        "and that the driver's libcuda.so.1 is on LD_LIBRARY_PATH."
    )


def _fastest_dtype(device: torch.device, backend: str) -> torch.dtype:
    """A 16-bit dtype if the hardware multiplies in it. Emulated 16-bit arithmetic is slower than float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    native = backend == "amx" or (
        backend in ("avx512bf16", "reference") and torch.cpu.get_capabilities().get("avx512_bf16")
    )
    return torch.bfloat16 if native else torch.float32
