"""What kind of CPU this host has."""

import platform
from pathlib import Path

_VECTOR_UNITS = ("avx", "fma", "amx", "f16c", "asimd", "sve", "bf16", "i8mm")


def description() -> str:
    """The maker and the vector instructions, which pick the kernels and so how floats round."""
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    flags = fields.get("flags", fields.get("Features", "")).split()
    units = sorted(flag for flag in flags if flag.startswith(_VECTOR_UNITS))
    maker = fields.get("vendor_id", fields.get("CPU implementer", ""))
    return " ".join([platform.machine(), maker, *units])
