"""Memory in huge pages, for weights and large activations.

A decode step reads every weight once. In pages of 4 KiB it also misses the TLB at each page, which is costly in a
virtual machine. Most Linux systems give huge pages only to memory that asks for them.
"""

import ctypes
import errno
import mmap
import resource
from contextlib import suppress
from functools import cache
from math import prod
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

HUGE_PAGE = 2 * 2**20
_ALWAYS_MAPPED = 32 * 2**20  # glibc maps a block of this size afresh for every allocation.
_MLOCK_ONFAULT = 1  # A plain mlock would copy every page of a private map.


def empty_in_huge_pages(like: Tensor, *shape: int) -> Tensor:
    """`like.new_empty(shape)`. A last, partly filled huge page stays in small pages, so no memory is wasted."""
    size = prod(shape) * like.element_size()
    if size < HUGE_PAGE or not like.is_cpu or not hasattr(mmap, "MADV_HUGEPAGE"):
        return like.new_empty(shape)
    memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % HUGE_PAGE
    with suppress(OSError):  # A kernel without huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    return torch.frombuffer(memory, dtype=like.dtype, count=prod(shape), offset=start).view(shape)


def empty_activation(dtype: torch.dtype, *shape: int) -> Tensor:
    """Like `torch.empty`, but a large tensor asks for huge pages.

    malloc never reuses such a block, so every layer would otherwise take a page fault for each 4 KiB of it. Unlike in
    `empty_in_huge_pages`, PyTorch allocates the tensor, so that the tower's memory profile counts it.
    """
    tensor = torch.empty(shape, dtype=dtype)
    if tensor.nbytes >= _ALWAYS_MAPPED and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % HUGE_PAGE
        start, size = tensor.data_ptr() + skipped, (tensor.nbytes - skipped) // HUGE_PAGE * HUGE_PAGE
        _advise(start, size, mmap.MADV_HUGEPAGE)
    return tensor


def map_file(descriptor: int, size: int, is_sparse: bool) -> Tensor:
    """A file's first bytes. Unlike a map from Python's `mmap`, this holds no descriptor, of which a model has too few.

    Where `is_sparse`, a read brings in only the page that it touches. Otherwise pages are locked once they are read,
    as far as `ulimit -l` allows, so that other programs' files do not evict them.
    """
    try:
        storage = torch.UntypedStorage.from_file(f"/dev/fd/{descriptor}", False, size)
    except RuntimeError as error:
        raise OSError(errno.EIO, str(error)) from None
    if hasattr(mmap, "MADV_HUGEPAGE"):
        for advice in (mmap.MADV_RANDOM, mmap.MADV_NOHUGEPAGE) if is_sparse else (mmap.MADV_HUGEPAGE,):
            _advise(storage.data_ptr(), size, advice)
    if not is_sparse and (lock := getattr(ctypes.CDLL(None), "mlock2", None)):
        lock(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(size), _MLOCK_ONFAULT)
    return torch.empty(0, dtype=torch.uint8).set_(cast(torch.UntypedStorage, storage))


def in_fastest_pages(mapped: Tensor) -> Tensor:
    """A new map from `map_file` if the kernel gives it huge pages, or else a copy that has them.

    A map in huge pages is read as fast as anonymous memory, and one in small pages a fifth slower. Which it gets
    depends on the kernel, the file system and how the file came into the page cache.
    """
    if mapped.nbytes < HUGE_PAGE or not _has_huge_pages():
        return mapped
    pages = mapped.numpy()[: mapped.nbytes // HUGE_PAGE * HUGE_PAGE].reshape(-1, HUGE_PAGE)
    pages[:, 0].sum()  # If a huge page backs this byte, then the same fault has mapped the last one.
    before = _page_faults()
    pages[:, -1].sum()
    if _page_faults() - before <= len(pages) // 4:
        return mapped
    return empty_in_huge_pages(mapped, mapped.nbytes).copy_(mapped)


@cache
def _has_huge_pages() -> bool:
    with suppress(OSError):
        return "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    return False


def _page_faults() -> int:
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_minflt + usage.ru_majflt


def _advise(address: int, size: int, advice: int) -> None:
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)
