"""The lines of a TOML file's keys."""

from ctxcert.text.toml_lines import lines_of_keys

TEXT = """\
# a [ comment with "
a = "a # [ \\" string"
b = '''
[not.a.table]
''''
c = [
  { d = 1 },  # ]
]
e = \"\"\"
f = \\\"\"\" [
\"\"\"\"
[[g]]
[[g.h]]
[[g]]
  [[g.h]]
"i.j".k = ''
[g.l]
m = "\""""


def test_strings_comments_and_arrays_of_tables_do_not_mislead():
    assert lines_of_keys(TEXT) == {
        ("a",): 2,
        ("b",): 3,
        ("c",): 6,
        ("c", 0): 6,
        ("c", 0, "d"): 6,
        ("e",): 9,
        ("g",): 12,
        ("g", 0): 12,
        ("g", 0, "h"): 13,
        ("g", 0, "h", 0): 13,
        ("g", 1): 14,
        ("g", 1, "h"): 15,
        ("g", 1, "h", 0): 15,
        ("g", 1, "h", 0, "i.j"): 16,
        ("g", 1, "h", 0, "i.j", "k"): 16,
        ("g", 1, "l"): 17,
        ("g", 1, "l", "m"): 18,
    }
