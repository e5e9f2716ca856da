"""The little of DER that key stores need beyond the library."""


def encode(tag: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    if len(body) < 0x80:
        return bytes([tag, len(body)]) + body
    size = len(body).to_bytes((len(body).bit_length() + 7) // 8)
    return bytes([tag, 0x80 | len(size)]) + size + body


def bodies(data: bytes) -> list[bytes]:
    """The content of each value in a run of them. Raises ValueError."""
    found, at = [], 0
    while at < len(data):
        length = int.from_bytes(data[at + 1 : at + 2])
        start = at + 2 + max(0, length - 0x80)
        at = start + (length if length < 0x80 else int.from_bytes(data[at + 2 : start]))
        if at > len(data):
            raise ValueError("a value is cut short")
        found.append(data[start:at])
    return found
