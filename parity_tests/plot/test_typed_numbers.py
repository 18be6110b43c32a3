import pytest

from functrain._core.typed_numbers import read_number, read_whole, read_wholes


@pytest.mark.parametrize(
    ("read", "text", "expected"),
    [
        (read_number, " 1.25e-4 ", 0.000125),
        (read_number, ".5", 0.5),
        (read_number, "0e-9", 0.0),
        (read_whole, "6e5", 600_000),
        (read_whole, "1.1e5", 110_000),
        (read_whole, "1,200,000", 1_200_000),
        (read_whole, "600_000", 600_000),
        (read_wholes, "[30, 60,90 1e3]", [30, 60, 90, 1000]),
        (read_wholes, "1000,2000", [1000, 2000]),
    ],
)
def test_what_has_one_reading_is_read(read, text, expected):
    assert repr(read("x", text)) == repr(expected)


@pytest.mark.parametrize(
    ("read", "texts"),
    [
        (read_number, ["", "0,001", "1,500", "nan", "inf", "1e999", "1e-999", "3e", "1/3", "5%"]),
        (read_whole, ["2.5", "2.000", "2,00", "20,00,000", "0,100", "2 000", "600k", "1e99"]),
        (read_wholes, ["2,000", "100,200", "30, x"]),
    ],
)
def test_all_else_is_refused(read, texts):
    for text in texts:
        with pytest.raises(ValueError, match="warmup"):
            read("warmup", text)
