"""`python -m trainer` is `python -m neurst_like train`: neurst_like/cli/commands/train.py."""

import sys

from neurst_like.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
