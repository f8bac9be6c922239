"""The structures of XLA's foreign function interface, each as far as its last field in use.

A class `Name` mirrors `XLA_FFI_Name` in `xla/ffi/api/c_api.h`, which jaxlib ships.
"""

import ctypes
from ctypes import Structure, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from jaxgen_kernels.native.memory import Buffer as Memory
from jaxgen_kernels.native.values import I8, I32, I64, POINTER, Value

API_VERSION = (0, 1)
"""The oldest version with all that is used here."""
METADATA_EXTENSION = 1

_HEAD = (("struct_size", c_size_t), ("extension_start", c_void_p))


class Api_Version(Structure):
    _fields_ = (*_HEAD, ("major_version", c_int), ("minor_version", c_int))


class Metadata(Structure):
    _fields_ = (("struct_size", c_size_t), ("api_version", Api_Version))


class Extension_Base(Structure):
    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_void_p))


class Metadata_Extension(Structure):
    _fields_ = (("extension_base", Extension_Base), ("metadata", c_void_p))


class Buffer(Structure):
    _fields_ = (*_HEAD, ("dtype", c_int), ("data", c_void_p), ("rank", c_int64), ("dims", c_void_p))


class Args(Structure):
    _fields_ = (*_HEAD, ("size", c_int64), ("types", c_void_p), ("args", c_void_p))


class Rets(Structure):
    _fields_ = (*_HEAD, ("size", c_int64), ("types", c_void_p), ("rets", c_void_p))


class CallFrame(Structure):
    _fields_ = (
        *_HEAD,
        ("api", c_void_p),
        ("ctx", c_void_p),
        ("stage", c_int),
        ("args", Args),
        ("rets", Rets),
    )


class Api(Structure):
    _fields_ = (
        *_HEAD,
        ("api_version", Api_Version),
        ("internal_api", c_void_p),
        ("_unused", c_void_p * 11),
        ("XLA_FFI_ThreadPool_Schedule", c_void_p),
    )


class ThreadPool_Schedule_Args(Structure):
    _fields_ = (*_HEAD, ("ctx", c_void_p), ("task", c_void_p), ("data", c_void_p))


def field(address: Value, structure: type[Structure], path: str) -> Memory:
    """Where a field such as `"args.size"` lies in the structure at `address`."""
    offset = 0
    kind: Any = structure
    for name in path.split("."):
        offset += getattr(kind, name).offset
        kind = {entry[0]: entry[1] for entry in kind._fields_}[name]
    element = POINTER if kind is c_void_p else {4: I32, 8: I64}[ctypes.sizeof(kind)]
    return Memory(address, I8)[offset].view(element)
