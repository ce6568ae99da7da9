#!/usr/bin/env bash
# Set up a Windows Python with our dependencies in FOLDER, for tests/test_windows.py.
# Needs micromamba, uv, and Debian's wine, wine64 and g++-mingw-w64-x86-64-posix.
set -euo pipefail
folder=$1
project=$(dirname "$0")/../../pyproject.toml

WINEDLLOVERRIDES="mscoree,mshtml=" winecfg -v win10
micromamba create -qy -p "$folder" --platform win-64 -c conda-forge python=3.12
uv pip install -q --system-certs --python-platform windows --python-version 3.12 \
    --target "$folder/Lib/site-packages" -r "$project" --extra test

# Wine 8 aborts in the WMI that `platform` tries first and in the CopyFile2 that `shutil` prefers,
# and lacks the source of random numbers that Rust's libraries use.
rm "$folder/DLLs/_wmi.pyd"
echo 'import _winapi; vars(_winapi).pop("CopyFile2", None)' > "$folder/Lib/site-packages/wine.pth"
x86_64-w64-mingw32-gcc-posix -shared -xc - -ladvapi32 -o "$folder/bcryptprimitives.dll" <<'END'
unsigned char SystemFunction036(void *, unsigned long);
int ProcessPrng(void *data, unsigned long long size) { return SystemFunction036(data, size); }
END
echo "export LLAMA_TEST_WINDOWS_PYTHON=$folder/python.exe"
