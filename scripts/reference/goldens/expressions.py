"""Expressions with the filters and functions that transformers adds to Jinja, and the text that they render to."""

from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

from goldens.files import write_json

VALUE = "{'b': [1, 2.5, none, true], 'a': {'é': '<&>\\'\"😀'}, 'c': [], 'd': {}}"
EXPRESSIONS = [
    "[tools is none, tools is defined, documents is none] | tojson",
    f"{VALUE} | tojson",
    f"{VALUE} | tojson(indent=2)",
    f"{VALUE} | tojson(ensure_ascii=true, sort_keys=true)",
    f"{VALUE} | tojson(separators=(',', ':'))",
    f"{VALUE} | tojson(false, 1)",
    "strftime_now('%Y-%m-%d %b') | length",
    "'%s has %d, or %.2f%%' % ('it', 3, 2.5)",
    "'Picture %03d: ' % messages | length ~ 'end'",
    "7 % 4",
]


def write(path: Path) -> None:
    conversation = [{"role": "user", "content": "a"}]
    rendered = [render_jinja_template([conversation], chat_template=f"{{{{ {text} }}}}")[0][0] for text in EXPRESSIONS]
    write_json(path, dict(zip(EXPRESSIONS, rendered, strict=True)))
