"""Record files in format version 1, written without the product's code."""

import zlib


def write_record(path, body):
    path.write_bytes(b'{"version":1,"crc32":%d,"record":%s}' % (zlib.crc32(body), body))
