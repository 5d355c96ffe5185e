# ruff: noqa: F403, F405, SIM105
try:
    from spack_repo.builtin.build_systems.cmake import CMakePackage
except ImportError:
    pass  # Before Spack 1.0, it comes from spack.package.

from spack.package import *


class Simdjson(CMakePackage):
    """The JSON parser with which weft reads rows. Spack 0.23 has no recipe for it."""

    url = "https://github.com/simdjson/simdjson/archive/v3.12.2.tar.gz"

    version("3.12.2", sha256="8ac7c97073d5079f54ad66d04381ec75e1169c2e20bfe9b6500bc81304da3faf")

    depends_on("c", type="build")
    depends_on("cxx", type="build")
