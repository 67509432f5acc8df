"""The process of BytePS's scheduler or of a server. Its arguments are the addresses to admit."""

import importlib
import os
import sys
from pathlib import Path

from neurst_like.backends import firewall

if __name__ == "__main__":
    engine = importlib.import_module("byteps_host")
    library = Path(engine.__path__[0], "libserver.so")
    firewall.guard([library], os.environ["DMLC_NODE_HOST"], sys.argv[1:])
    engine.serve()
