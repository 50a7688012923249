"""Prints what the CUDA driver says of the first GPU, as JSON. A process of its own sees a new LD_LIBRARY_PATH."""

import ctypes
import json
import sys

INTEGRATED, CAPABILITY_MAJOR, CAPABILITY_MINOR = 18, 75, 76  # CUdevice_attribute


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
    name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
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
