"""Train a recipe from any file, with or without a call to `vivace.main`: python -m vivace.run FILE.py [VARIANT] ..."""

import sys

from vivace import lookup
from vivace.cli import train
from vivace.cli.guard import guarded
from vivace.errors import check

if __name__ == "__main__":
    with guarded():
        check(sys.argv[1:], "Name a recipe file: python -m vivace.run FILE.py [VARIANT] --data DIR")
        sys.modules["__main__"] = lookup.module_named(sys.argv[1])
    train.main(sys.argv[2:])
