"""The heap is tried in a process of its own, where we know what it holds."""

import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc", reason="other allocators are left alone"
)


CROWDING = """
from turing_jax.runtime import process as heap

def megabytes():
    return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) // 1000

heap.keep_freed_memory()
b"x" * 200_000_000
for share in (0.99, 0.0):
    heap.release_if_crowded(share)
    print(megabytes())
"""

MOVING = """
import ctypes, sys
from turing_jax.runtime import process as heap

SIZE = 50_000_000
heap.keep_freed_memory()
libc, scratch = heap._libc(), heap.Scratch(SIZE + 6000, 1)
for size in range(SIZE, SIZE + 6000, 1000):  # each just too large for the hole that the last left
    if sys.argv[1] == "make_room":
        scratch.make_room()
    block, lasting = libc.malloc(size), libc.malloc(2 * SIZE)
    ctypes.memset(block, 1, size)
    libc.free(block)
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1000)
"""


def printed_numbers(program, *arguments):
    return map(int, subprocess.check_output([sys.executable, "-c", program, *arguments]).split())


def test_freed_memory_is_kept_until_the_machine_is_crowded():
    roomy, crowded = printed_numbers(CROWDING)
    assert roomy - crowded > 150


def test_a_block_that_keeps_moving_does_not_leave_its_pages_behind():
    (alone,), (helped,) = printed_numbers(MOVING, "alone"), printed_numbers(MOVING, "make_room")
    assert alone > 250 and helped < 120
