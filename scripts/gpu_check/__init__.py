"""The stages of scripts/gpu-check. They need only the standard library."""

import sys

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("error: gpu-check needs Python 3.11 or later; try `uv run --python 3.12 scripts/gpu-check`")
