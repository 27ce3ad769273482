import pytest

from loadbay.host.properties import default_properties, server_flag, server_number


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_is_read_with_its_continued_lines_escapes_and_variables(newline, tmp_path, monkeypatch):
    lines = [
        "# a=1\\",
        "a : 2",
        "",
        "models={\\",
        '  "x"\\: 1\\',
        "  }",
        r"b c:\\",
        r"d=caf\u00e9",
        "e=$$SIZE$$",
    ]
    (tmp_path / "other.properties").write_bytes(newline.join(lines).encode())
    monkeypatch.setenv("TS_CONFIG_FILE", str(tmp_path / "other.properties"))
    monkeypatch.setenv("SIZE", "7")
    assert default_properties() == {"a": "2", "models": '{"x": 1}', "b": "c:\\", "d": "café", "e": "7"}


def test_a_variable_counts_only_where_the_file_allows_it(monkeypatch):
    monkeypatch.setenv("TS_FLAG", "TRUE")
    monkeypatch.setenv("TS_NUMBER", "2")
    properties = {"flag": "yes", "number": "1"}
    assert (server_flag(properties, "flag", True), server_number(properties, "number", 0)) == (False, 1)
    properties["enable_envvars_config"] = "True"
    assert (server_flag(properties, "flag", False), server_number(properties, "number", 0)) == (True, 2)
    assert (server_flag(properties, "absent", True), server_number(properties, "absent", 9)) == (True, 9)
