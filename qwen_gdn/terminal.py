"""Makes text from data files and checkpoints safe to print."""

# C0 and C1 controls, DEL, the marks that reorder bidirectional text, and surrogates, which cannot be encoded.
_CODES = (*range(0x20), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A), *range(0xD800, 0xE000))
_ESCAPES = {code: f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}" for code in _CODES if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """`text` with its control characters spelt out, as in `\\x1b`. Newlines and tabs are kept."""
    return text.translate(_ESCAPES)
