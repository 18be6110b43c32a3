"""CRC-32, as zip files and our checkpoints use it."""

try:
    from zlib_ng.zlib_ng import crc32  # several times as fast, with the same values
except ImportError:  # a checkout that was not installed
    from zlib import crc32

__all__ = ["crc32"]
