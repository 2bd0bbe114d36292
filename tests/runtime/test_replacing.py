"""Every file that the project writes appears whole, and replaces only a plain file or a link."""

import os

import pytest

from tritonops.runtime.files import replacing


@pytest.mark.parametrize("name", ["pipe", "link"])
def test_a_pipe_is_refused_also_behind_a_link(name, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    with pytest.raises(OSError, match=f"{name}.*pipe or a device"), replacing(tmp_path / name):
        pass
    assert [each.is_fifo() for each in tmp_path.iterdir()] == [True, True]


@pytest.mark.parametrize("name", ["old", "link"])
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_the_new_file_has_the_old_permissions_before_it_is_written(name, mode, tmp_path):
    (tmp_path / "old").touch()
    (tmp_path / "old").chmod(mode)
    (tmp_path / "link").symlink_to("old")
    with replacing(tmp_path / name) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == mode
        file.write(b"new")
    assert (tmp_path / name).lstat().st_mode & 0o777 == mode
    assert (tmp_path / "old").read_bytes() == (b"new" if name == "old" else b"")
