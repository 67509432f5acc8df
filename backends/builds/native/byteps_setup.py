"""Packs the compiled libraries as the `byteps-host` wheel."""

import os

import setuptools


class _BinaryDistribution(setuptools.Distribution):
    def has_ext_modules(self) -> bool:
        return True


setuptools.setup(
    name="byteps-host",
    version=os.environ["BYTEPS_HOST_VERSION"],
    description="BytePS's worker, server and scheduler for tensors in host memory.",
    packages=["byteps_host"],
    package_data={"byteps_host": ["*.so"]},
    distclass=_BinaryDistribution,
)
