"""The memory that a group of processes holds, with each shared page counted once.

The kernel's proportional sizes would not do for files: they give part of a library to processes outside the group.
"""

import mmap
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_PRESENT_AND_OF_A_FILE = np.uint64(1 << 63 | 1 << 61)  # In an entry of pagemap. Shared memory counts as a file.


def resident_bytes(pids: Iterable[int]) -> int:
    anonymous = 0
    pages = defaultdict[str, list[NDArray[np.intp]]](list)
    for pid in pids:
        with suppress(OSError):  # The process has ended.
            rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
            anonymous += 1024 * sum(map(int, re.findall(r"Pss_Anon:\s+(\d+) kB", rollup)))
            for file, numbers in _file_pages(pid):
                pages[file].append(numbers)
    return anonymous + mmap.PAGESIZE * sum(len(np.unique(np.concatenate(each))) for each in pages.values())


def _file_pages(pid: int) -> Iterator[tuple[str, NDArray[np.intp]]]:
    """For each mapping of a file, the file, and the numbers within it of the pages that this process has resident."""
    with Path(f"/proc/{pid}/pagemap").open("rb", buffering=0) as pagemap:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            addresses, _, offset, device, inode, *_ = line.split()
            if inode != "0":
                start, end = (int(address, 16) // mmap.PAGESIZE for address in addresses.split("-"))
                pagemap.seek(8 * start)
                entries = np.frombuffer(pagemap.read(8 * (end - start)), dtype=np.uint64)
                found = np.flatnonzero(entries & _PRESENT_AND_OF_A_FILE == _PRESENT_AND_OF_A_FILE)
                yield f"{device} {inode}", found + int(offset, 16) // mmap.PAGESIZE
