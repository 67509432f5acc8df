import sys

from neurst_like.cli.main import main

sys.exit(main(sys.argv[1:]))
