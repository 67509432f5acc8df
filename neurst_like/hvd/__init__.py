"""Horovod's interface, on any backend: `import neurst_like.hvd as hvd`.

The code is in `neurst_like.compat.horovod`. See docs/migration.md.
"""

from neurst_like.compat.horovod import *  # noqa: F403
from neurst_like.compat.horovod import __all__  # noqa: F401
