import os
import stat

from turing_jax.runtime.process import memory_limit
from turing_jax.runtime.storage import replacing, write_text


def test_two_writers_of_one_file_each_leave_their_own_whole(tmp_path):
    path = tmp_path / "out.csv"
    with replacing(path) as first:
        first.write_text("first")
        write_text(path, "second")
        assert path.read_text() == "second"
    assert path.read_text() == "first"
    assert os.listdir(tmp_path) == ["out.csv"]


def test_links_modes_and_pipes_are_respected(tmp_path):
    private, link, pipe = (tmp_path / name for name in ("private", "link", "pipe"))
    private.touch(0o600)
    link.symlink_to(private)
    write_text(link, "rows")
    assert link.is_symlink() and private.read_text() == "rows"
    assert stat.S_IMODE(private.stat().st_mode) == 0o600
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_text(pipe, "rows")
    assert os.read(reader, 10) == b"rows"
    os.close(reader)


def test_a_containers_limit_counts_as_the_machines(tmp_path):
    write_text(tmp_path / "proc/self/cgroup", "0::/pod/job\n")
    write_text(tmp_path / "sys/fs/cgroup/pod/job/memory.max", "max\n")
    write_text(tmp_path / "sys/fs/cgroup/pod/memory.max", "1000000\n")
    assert memory_limit(tmp_path) == 1_000_000 < memory_limit(tmp_path / "nothing")
