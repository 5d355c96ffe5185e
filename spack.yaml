# Builds this checkout:  spack env activate . && spack install
# docs/install.md shows how to use a site's own MPI, Slurm and CUDA.
spack:
  specs:
    # For GPUs:  weft@main +cuda cuda_arch=90, which also fetches CUTLASS
    - weft@main
  develop:
    weft:
      spec: weft@main
      path: .
  repos:
    - $env/packaging/spack_repo/weft
  packages:
    all:
      providers:
        mpi: [openmpi]
        blas: [openblas]
  concretizer:
    unify: true
  view: true
