# shellcheck shell=bash
# Installs what the other scripts need, on Debian and Ubuntu. Each `ensure_` function does nothing
# if its tools are there, and fails, having said why, if it cannot get them.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
target_dir=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
tools_dir=${XDG_CACHE_HOME:-$HOME/.cache}/waveattn
# One cache serves clippy, the tests and release builds.
export WAVEATTN_KERNEL_CACHE=${WAVEATTN_KERNEL_CACHE:-$target_dir/kernel-cache}

# Without a card Hopper's kernels can only be compiled, which is slow. The quick checks take one of
# each kind, and the wheel has them all.
# shellcheck disable=SC2034 # Other scripts use it.
some_cuda_kernels=prefill-bf16-d128-128x128-cluster2,latent-f16-d576-64x64\$,decode-bf16-d64,masked-f16-d128-128,general-bf16-d576,mixed-bf16-d128-16,mixed-f16-d128-128

say() { echo "waveattn: $*" >&2; }
have() { command -v "$1" >/dev/null; }

as_root() {
  if [ "$(id -u)" = 0 ]; then
    "$@"
  elif have sudo; then
    sudo "$@"
  else
    say "this needs root, and there is no sudo: $*"
    return 1
  fi
}

apt_refresh() {
  [ -z "${apt_is_fresh:-}" ] || return 0
  have apt-get || return 1
  as_root apt-get update -qq >&2 || return 1
  apt_is_fresh=yes
}

# Prints the version of a package that apt would install.
apt_candidate() { apt-cache policy "$1" | sed -n 's/^ *Candidate: \([0-9].*\)/\1/p' | grep .; }

ensure_packages() {
  local package missing=()
  for package in "$@"; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  [ ${#missing[@]} != 0 ] || return 0
  say "installing ${missing[*]}"
  if ! { apt_refresh && as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null; }; then
    say "could not install ${missing[*]}"
    return 1
  fi
}

at_least() { [ "$(printf '%s\n' "$1" "$2" | sort -V | head -n 1)" = "$2" ]; }

rust_version() { sed -n 's/^rust-version = "\(.*\)"/\1/p' "$root/$1/Cargo.toml"; }

# ensure_rust CRATE gets a Rust that is new enough for the crate in that folder of the checkout.
ensure_rust() {
  local needed suffix version
  needed=$(rust_version "$1")
  have cc || ensure_packages gcc libc6-dev || return 1
  PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
  if have cargo && at_least "$(rustc --version | cut -d ' ' -f 2)" "$needed"; then return 0; fi

  if ! have rustup && apt_refresh; then
    ensure_packages ca-certificates || return 1
    # Debian's stable releases keep a recent Rust under the names that end in -web.
    for suffix in "" -web; do
      version=$(apt_candidate "rustc$suffix") || continue
      if at_least "$version" "$needed"; then
        ensure_packages "rustc$suffix" "cargo$suffix"
        return
      fi
    done
  fi
  if ! have rustup; then
    say "installing Rust with rustup"
    have curl || ensure_packages curl || return 1
    if ! curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path >&2; then
      say "could not get rustup. Install Rust $needed or later; Debian's security suite has rustc-web"
      return 1
    fi
  fi
  rustup toolchain install stable >&2 || return 1
  export RUSTUP_TOOLCHAIN=stable PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
}

# Prints the newest version of clang, from 19 up, that is installed with its linker.
installed_clang() {
  local major
  for major in $(seq 30 -1 19); do
    if have "clang-$major" && have "ld.lld-$major"; then
      echo "$major"
      return 0
    fi
  done
  return 1
}

# ensure_clang [OLDEST]
ensure_clang() {
  local major oldest=${1:-19}
  major=$(installed_clang) && [ "$major" -ge "$oldest" ] && return 0
  apt_refresh || return 1
  for major in $(seq 22 -1 "$oldest"); do
    if apt_candidate "clang-$major" >/dev/null; then
      ensure_packages "clang-$major" "lld-$major"
      return
    fi
  done
  say "this system has no package of clang $oldest or newer"
  return 1
}

# Whether a compiler waits in the probe for gfx12's scalar-register hazard. This only decides what
# to install: the build reads the same listing more strictly.
guards_gfx12() {
  "$1" -x hip --cuda-device-only -nogpuinc -nogpulib -O3 --offload-arch=gfx1201 \
    -S "$root/build/hip/hazard.hip" -o - 2>/dev/null |
    sed -n '/s_mul_i32 s20/,/v_xor_b32/p' | grep s_wait_alu >/dev/null
}

# For the targets in WAVEATTN_TARGETS, or the build's default ones.
ensure_hip_toolchain() {
  local rocm=${ROCM_PATH:-/opt/rocm}
  [ -e "$rocm/include/hip/hip_runtime_api.h" ] || [ -e /usr/include/hip/hip_runtime_api.h ] ||
    ensure_packages libamdhip64-dev || return 1
  [ -z "${WAVEATTN_HIP_COMPILER:-}" ] || return 0
  if [[ ${WAVEATTN_TARGETS:-all} =~ all|gfx12 ]]; then
    # Failing both, the build says what the compilers lack.
    if guards_gfx12 "$rocm/bin/hipcc" || ensure_clang 20; then return 0; fi
  fi
  [ -x "$rocm/bin/hipcc" ] || ensure_clang
}

# The emulator decodes with llvm-objdump, and compiles its own test kernels with clang.
ensure_emulator_tools() { ensure_clang && ensure_packages "llvm-$(installed_clang)"; }

# ensure_venv DIR PACKAGE... keeps a Python environment with just those packages.
ensure_venv() {
  local dir=$1
  shift
  [ "$(cat "$dir/installed" 2>/dev/null)" != "$*" ] || return 0
  say "installing $* into $dir"
  python3 -c 'import ensurepip' 2>/dev/null || ensure_packages python3 python3-venv || return 1
  python3 -m venv --clear "$dir" &&
    "$dir/bin/pip" install --quiet --disable-pip-version-check "$@" >&2 &&
    echo "$*" >"$dir/installed"
}

# Sets WAVEATTN_NVCC: to the machine's nvcc if that is recent, or else to NVIDIA's from PyPI.
ensure_cuda_toolchain() {
  local nvcc release packages=$tools_dir/nvcc
  [ -z "${WAVEATTN_NVCC:-}" ] || return 0
  have g++ || ensure_packages g++ || return 1
  for nvcc in "${CUDA_HOME:-${CUDA_PATH:-/usr/local/cuda}}/bin/nvcc" nvcc; do
    have "$nvcc" || continue
    release=$("$nvcc" --version | sed -n 's/.*release \([0-9.]*\),.*/\1/p')
    if at_least "$release" 12.8; then
      export WAVEATTN_NVCC=$nvcc
      return 0
    fi
  done
  ensure_venv "$packages" nvidia-{cuda-nvcc,cuda-crt,nvvm}==13.0.88 \
    nvidia-cuda-{runtime,cccl}'==13.0.*' || return 1
  WAVEATTN_NVCC=$(echo "$packages"/lib/*/site-packages/nvidia/cu13/bin/nvcc)
  export WAVEATTN_NVCC
}

# ensure_cross_rust TARGET makes `cargo` and `rustc` ones that can build for it. conda-forge's library
# fits only its own compiler, so that comes too, in the oldest version that we support.
ensure_cross_rust() {
  local version prefix
  [ ! -d "$(rustc --print target-libdir --target "$1")" ] || return 0
  if have micromamba; then
    version=$(rust_version .)
    prefix=$tools_dir/rust-$version-$1
    if [ ! -d "$prefix/lib/rustlib/$1" ]; then
      say "installing Rust $version for $1 into $prefix"
      micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge --no-deps \
        {rust,"rust-std-$1","rust-std-$(uname -m)-unknown-linux-gnu"}"=$version" >&2 || return 1
    fi
    PATH=$prefix/bin:$PATH
  elif have rustup; then
    rustup target add "$1" >&2
  else
    say "Rust's library for $1 comes through rustup or micromamba, and neither is installed"
    return 1
  fi
}

# A Debian testing root, for its hipcc and its HIP runtime and headers: those of stable are too old.
hipcc_root=$tools_dir/hipcc-root
ensure_hipcc_root() {
  [ ! -e "$hipcc_root/usr/bin/hipcc" ] || return 0
  say "installing hipcc into $hipcc_root"
  ensure_packages debootstrap debian-archive-keyring || return 1
  mkdir -p "$tools_dir"
  as_root debootstrap --variant=minbase forky "$hipcc_root" "" sid >/dev/null || return 1
  as_root unshare --mount --pid --fork --mount-proc="$hipcc_root/proc" chroot "$hipcc_root" \
    env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends hipcc libamdhip64-dev >/dev/null
}
