# ruff: noqa: F403, F405
import os
from pathlib import Path

try:
    from spack_repo.builtin.build_systems.cmake import CMakePackage
    from spack_repo.builtin.build_systems.cuda import CudaPackage

    IS_SPACK_1 = True
except ImportError:
    IS_SPACK_1 = False  # They then come from spack.package.

from spack.package import *


class Weft(CMakePackage, CudaPackage):
    """A trainer for transformers on HPC clusters."""

    # The clone that holds this recipe. `package_attributes` in packages.yaml can name another.
    git = Path(__file__).resolve().parent.joinpath("../../../../..").resolve().as_uri()

    version("main", branch="main")

    variant("arrow", default=IS_SPACK_1, description="Read Parquet, Arrow and CSV files")
    variant("chat", default=True, description="Render chat templates with Jinja2")

    depends_on("c", type="build")
    depends_on("cxx", type="build")
    depends_on("cmake@3.25:", type="build")
    depends_on("catch2", type="test")

    if IS_SPACK_1:
        depends_on("arrow@21:+csv+ipc+parquet+lz4+snappy+zlib+zstd", when="+arrow")
    else:
        conflicts("+arrow", msg="the Arrow of Spack 0.23 is too old, and has no CSV reader")
    depends_on("blas", when="~cuda")
    depends_on("boost+program_options")
    depends_on("fmt@9:")
    depends_on("hdf5@1.10.7:+mpi")
    depends_on("hwloc@2.5:")
    depends_on("kokkos@3.4:+serial~cuda", when="~cuda")
    depends_on("libzip")
    depends_on("mpi")
    depends_on("nlohmann-json@3.11:", type="build")
    depends_on("pcre2+jit")
    depends_on("py-jinja2@3.1.6:", type=("build", "run"), when="+chat")
    depends_on("python@3.10:", type=("build", "run"), when="+chat")
    depends_on("random123", type="build")
    depends_on("rapidjson@1.1:", type="build")
    depends_on("simdjson@3:")
    depends_on("utf8proc")
    depends_on("xxhash@0.8:")
    depends_on("zlib-api")
    depends_on("zstd")

    conflicts("%gcc@:11", msg="weft needs the C++20 of GCC 12")
    conflicts("^[virtuals=blas] intel-oneapi-mkl", msg="weft needs a cblas.h, which MKL lacks")
    conflicts("cuda_arch=none", when="+cuda", msg="name the GPU, as in cuda_arch=90")

    with when("+cuda"):
        depends_on("cuda@12.1:")
        depends_on("cudnn@9:")
        # A shared Kokkos needs libcuda.so.1, which login nodes lack.
        depends_on("kokkos@4:+serial+cuda+wrapper~shared+pic")
        for arch in CudaPackage.cuda_arch_values:
            depends_on(f"kokkos cuda_arch={arch}", when=f"cuda_arch={arch}")
            depends_on(f"nccl cuda_arch={arch}", when=f"cuda_arch={arch}")

    # Headers only, and Spack has no package for them.
    resource(
        name="cudnn-frontend",
        git="https://github.com/NVIDIA/cudnn-frontend.git",
        tag="v1.18.0",
        destination="build",
        placement="cudnn-frontend",
        when="+cuda",
    )

    # Headers only too, and Spack's package is too old for the grouped GEMM.
    resource(
        name="cutlass",
        git="https://github.com/NVIDIA/cutlass.git",
        tag="v4.3.5",
        destination="build",
        placement="cutlass",
        when="+cuda cuda_arch=90",
    )

    def cmake_args(self):
        spec = self.spec
        args = [
            self.define_from_variant("WEFT_CUDA", "cuda"),
            self.define_from_variant("WEFT_ARROW", "arrow"),
            self.define("WEFT_TESTS", self.run_tests),
            self.define("WEFT_CCACHE", False),
            self.define("Kokkos_ROOT", spec["kokkos"].prefix),
        ]
        if spec.satisfies("+chat"):
            # With the build's search path compiled in, weft finds Jinja2 without `spack load`.
            args += [
                self.define("WEFT_PYTHON", spec["python"].command.path),
                self.define("WEFT_PYTHON_PATH", os.environ.get("PYTHONPATH", "")),
            ]
        if spec.satisfies("+arrow"):
            args.append(self.define("Arrow_ROOT", spec["arrow"].prefix))
        if spec.satisfies("+cuda"):
            frontend = os.path.join(self.stage.source_path, "build", "cudnn-frontend")
            cutlass = os.path.join(self.stage.source_path, "build", "cutlass")
            args += [
                self.define("CMAKE_CUDA_ARCHITECTURES", spec.variants["cuda_arch"].value),
                self.define("CUDNN_FRONTEND_ROOT", frontend),
                self.define("CUDNN_ROOT", spec["cudnn"].prefix),
                self.define("CUTLASS_ROOT", cutlass),
                self.define("NCCL_ROOT", spec["nccl"].prefix),
            ]
        else:
            blas = spec["blas"]
            args += [
                self.define("CBLAS_ROOT", blas.prefix),
                self.define("CBLAS_LIBRARY", blas.libs),
            ]
        return args

    def test_train(self):
        """train the example model on the README for a few steps"""
        share = self.prefix.share
        copy(os.path.join(share, "doc", "weft", "README.md"), "text.txt")
        Executable(self.prefix.bin.weft)(
            "train",
            os.path.join(share, "weft", "input", "quickstart.ini"),
            "--data.train=text.txt",
            "--data.valid=",
            "--train.steps=40",
            "--run.dir=run",
        )
