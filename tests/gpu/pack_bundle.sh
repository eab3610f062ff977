#!/usr/bin/env bash
# Packs the `overspill` command and Python package on PATH, with the GPU checks, into a folder that
# needs only a driver, PyTorch, transformers and pytest. The folder is replaced.
set -euo pipefail
cd "$(dirname "$0")/../.."
bundle=build/gpu-bundle
most_bytes=50000000

command=$(command -v overspill)
package=$(python -c 'import importlib.util as u; print(*u.find_spec("overspill").submodule_search_locations)')
if grep -q 'built without CUDA' "$command" "$package"/_core*.so; then
    echo "Overspill was built without CUDA: put nvcc on PATH, remove build/python, and try again" >&2
    exit 1
fi

if grep -q 'built without nccl.h' "$package"/_core*.so; then
    echo "Overspill was built without nccl.h, so the bundle's NCCL checks will fail" >&2
fi

rm -rf $bundle
mkdir -p $bundle/{bin,lib,python}
cp "$command" $bundle/bin/
cp -r "$package" $bundle/python/
cp --parents bench/{against_fsdp,namespaces}.py tests/gpu/test_*.py \
    tests/python/{support,test_parity,ranks_job,ranks_support}.py $bundle/
cp docs/gpu.md $bundle/README.md
install tests/gpu/run_bundle.py $bundle/run
echo '[pytest]' >$bundle/pytest.ini # or pytest would look for settings above the folder
find $bundle -name __pycache__ -prune -exec rm -r {} +

# glibc's own libraries have to match the other machine's loader.
ldd $bundle/bin/overspill $bundle/python/overspill/_core*.so |
    awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|rt|pthread)\.so/ { print $3 }' | sort -u |
    xargs cp --dereference --target-directory $bundle/lib

bytes=$(du -sb $bundle | cut -f1)
echo "$bundle is $((bytes / 1000000)) MB; copy it to a machine with a GPU, and run ./run in it"
((bytes < most_bytes))
