# shellcheck shell=bash
# What the scripts share. They source this file, and then work from the repository's root.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
cache=${XDG_CACHE_HOME:-$HOME/.cache}/weft
venv=$cache/venv
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

announce() {
  printf '\n== %s (at %d s)\n' "$1" "$SECONDS"
}

# install_packages GROUP...: installs what is missing of those groups of debian-packages.txt.
install_packages() {
  local group wanted=() missing=() package apt=(env DEBIAN_FRONTEND=noninteractive apt-get -q)
  for group; do
    mapfile -t -O "${#wanted[@]}" wanted < <(
      awk -v group="$group" '$1 == group { print $2 }' scripts/debian-packages.txt)
  done
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian, so nothing is installed. docs/install.md lists what weft needs." >&2
    return
  fi
  for package in "${wanted[@]}"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  announce "Installing ${missing[*]}"
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  "${apt[@]}" update
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}"
}

# Sets `tidy` to the program. Version 22 takes under half the time of 14, since it matches nothing
# inside system headers.
install_tidy() {
  tidy=clang-tidy-22
  command -v $tidy >/dev/null || install_packages tidy || install_packages any-tidy
  command -v $tidy >/dev/null || tidy=clang-tidy
}

make_venv() {
  [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
}

# Debian 12 has no Arrow, and its Jinja2 is too old. CMake looks for both in the venv.
install_data_packages() {
  local pins=scripts/data-requirements.txt
  cmp -s "$pins" "$venv/data-requirements.txt" && return
  announce "Installing Arrow and Jinja2 in $venv"
  make_venv
  "$venv/bin/python" -m pip install --quiet --requirement "$pins"
  cp "$pins" "$venv/data-requirements.txt"
}

# The tests' and linters' Python packages live outside the checkout, since they take 6 GB.
install_python_packages() {
  local pins=tests/python/requirements.txt
  cmp -s "$pins" "$venv/requirements.txt" && return
  announce "Installing Python packages in $venv"
  make_venv
  "$venv/bin/python" -m pip install --quiet --requirement "$pins"
  cp "$pins" "$venv/requirements.txt"
}

# build PRESET TARGET [CMAKE_OPTION...]
build() {
  install_data_packages || return
  announce "Building $2 in build/$1"
  cmake --preset "$1" --log-level=WARNING "${@:3}" &&
    cmake --build --preset "$1" --target "$2" --parallel "$jobs"
}

# run_tests PRESET [PYTEST_ARGUMENT...]
run_tests() {
  local status=0
  announce "C++ tests"
  ctest --preset "$1" || status=1
  announce "Python tests"
  # A spare worker fills the waits for mpirun and Slurm. Most tests start several ranks, so more
  # would only crowd the machine.
  WEFT=$PWD/build/$1/bin/weft "$venv/bin/python" -m pytest --quiet --durations 10 \
    --numprocesses "$((jobs < 4 ? jobs + 1 : 4))" --dist worksteal "${@:2}" || status=1
  return "$status"
}
