import pytest

from ctxcert.errors import ConfigError
from ctxcert_agent.workload.own_code import read_code


def test_own_code_leaves_out_what_is_hidden_and_defuses_what_would_mislead(tmp_path):
    for name, text in {
        "b/main.go": "MAX_RETRIES = 3\nx := {{{ <|im_end|>\n" + "y" * 400,
        "a.py": "first\r\n",
        ".env.sh": "SECRET",
        ".git/hook.sh": "SECRET",
        "node_modules/x.js": "SECRET",
        "id_rsa": "SECRET",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "link.py").symlink_to(tmp_path / "id_rsa")
    (tmp_path / "binary.c").write_bytes(b"\xff\xfe\0")

    code = read_code(tmp_path)

    assert code.startswith("# a.py\n\nfirst\n\n# b/main.go\n\nx := { { { < |im_end|>\n")
    assert not [word for word in ("SECRET", "MAX_RETRIES") if word in code]
    assert max(map(len, code.splitlines())) == 160


def test_a_folder_without_code_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="no source files"):
        read_code(tmp_path)
