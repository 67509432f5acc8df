"""`python -m trainer` is `python -m neurst_like train`, which is neurst_like/cli/train.py."""

import sys

from neurst_like.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
