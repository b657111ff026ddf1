import pytest

from exactgrad.io.documents import DamageError, parse_object
from exactgrad.io.text import decode


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_names_the_encoding(encoding):
    data = '\ufeff{"é": 1}\r\n'.encode(encoding)
    assert decode(data) == '{"é": 1}\r\n'
    assert parse_object(data) == {"é": 1}


def test_zero_bytes_are_not_taken_for_utf_16():
    assert decode(b"a\0bc") == "a\0bc"


def test_a_stray_character_after_json_is_located():
    with pytest.raises(DamageError, match="line 2, column 1"):
        parse_object(b"{}\n\x1a")
