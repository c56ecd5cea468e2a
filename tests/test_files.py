"""Whole-or-nothing writes, and JSON as editors save it."""

import pytest
import torch

from logitless.files import Format, read_header, read_json, write_json, write_tensors, writing_folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_in_any_unicode(tmp_path, encoding):
    (path := tmp_path / "a.json").write_bytes('\r\n{\r\n"名": "é"\r\n}\r\n\r\n'.encode(encoding))
    assert read_json(path) == {"名": "é"}


@pytest.mark.parametrize("content", [b"", b'{"a": 1', b"[1]", b'{"a": "\xe9"}'])
def test_bad_json_is_named(tmp_path, content):
    (path := tmp_path / "a.json").write_bytes(content)
    with pytest.raises(ValueError, match=r"a\.json .*JSON"):
        read_json(path)


def test_a_folder_changes_only_once_all_is_written(tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "a").write_text("old")
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(KeyboardInterrupt), writing_folder(folder) as draft:
            (draft / "a").write_text("half")
            raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes": "mine", "a": "old"}
    with writing_folder(tmp_path) as draft:
        (draft / "a").write_text("new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes": "mine", "a": "new"}


def test_tensors_keep_their_format_and_usual_permissions(tmp_path):
    write_tensors(tmp_path / "a", {"x": torch.eye(2, 3).T}, Format("ours", 1), {"step": 3})
    write_json(tmp_path / "b", {})
    header = read_header(tmp_path / "a", Format("ours", 1))
    assert header.details == {"step": 3} and torch.equal(header.tensors()["x"], torch.eye(3, 2))
    assert (tmp_path / "a").stat().st_mode == (tmp_path / "b").stat().st_mode
    with pytest.raises(ValueError, match="is not a theirs file: its format is ours"):
        read_header(tmp_path / "a", Format("theirs", 1))
