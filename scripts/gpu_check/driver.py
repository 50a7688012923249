"""Prints the first GPU's properties as JSON. It is a separate process so that a changed LD_LIBRARY_PATH applies."""

import ctypes
import json
import sys

# Values of CUdevice_attribute.
INTEGRATED = 18
CAPABILITY_MAJOR = 75
CAPABILITY_MINOR = 76


def main() -> None:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        sys.exit(f"error: found no CUDA driver ({error}); install NVIDIA's, release 580 or later")

    def call(function: str, *arguments: object) -> None:
        if status := getattr(cuda, function)(*arguments):
            sys.exit(f"error: {function} gave CUDA error {status}; see what nvidia-smi says")

    def integer(function: str, *arguments: object) -> int:
        value = ctypes.c_int()
        call(function, ctypes.byref(value), *arguments)
        return value.value

    call("cuInit", 0)
    device = integer("cuDeviceGet", 0)
    name = ctypes.create_string_buffer(256)
    memory = ctypes.c_size_t()
    call("cuDeviceGetName", name, len(name), device)
    call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    major, minor = (integer("cuDeviceGetAttribute", key, device) for key in (CAPABILITY_MAJOR, CAPABILITY_MINOR))
    gpu = {
        "name": name.value.decode(),
        "capability": 10 * major + minor,
        "memory_bytes": memory.value,
        "shares_memory": bool(integer("cuDeviceGetAttribute", INTEGRATED, device)),
        "driver_cuda_version": integer("cuDriverGetVersion"),
    }
    print(json.dumps(gpu))


if __name__ == "__main__":
    main()
