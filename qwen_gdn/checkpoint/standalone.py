"""The stub of a standalone checkpoint: one file that holds the whole package as text.

Transformers then fetches the package wherever it fetches the stub, at the same revision and with the same login, and
whoever is asked to trust the code can read it.
"""

import functools
from pathlib import Path

from qwen_gdn.checkpoint import bootstrap

PACKAGE = Path(__file__).parents[1]
_SUFFIXES = (".py", ".cu", ".cuh", ".yaml", ".typed")

# Later versions know a standalone stub by this first line, so it must not change.
_MARK = "# qwen_gdn standalone\n"
_LICENCE = "# SPDX-License-Identifier: Apache-2.0\n"
# The import is inside `try` because Transformers otherwise tells the user to install a package of that name.
_ENDING = """
provide(FILES, Path(__file__).parent)
try:
    import qwen_gdn
    from qwen_gdn import QwenGDNForCausalLM, QwenGDNForConditionalGeneration, QwenGDNModel
finally:
    del FILES
"""
# The end of either stub. These classes are looked up on demand, so that a package too old to have them opens the rest.
LATER_CLASSES = """

def __getattr__(name):
    if name.startswith("QwenGDN"):
        return getattr(qwen_gdn, name)
    raise AttributeError(name)
"""


@functools.cache
def package_stub() -> str:
    """The stub that holds the running package."""
    return make_stub(_package_files())


def _package_files() -> dict[str, str]:
    """The text of each file of the running package, by its path within it."""
    names = sorted(path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*") if path.suffix in _SUFFIXES)
    if "__init__.py" not in names:
        raise FileNotFoundError(
            f"A standalone checkpoint holds the source files of qwen_gdn, and {PACKAGE} no longer has them. "
            f"Restore them, or install the package from a clone of the project."
        )
    return {name: (PACKAGE / name).read_text(encoding="utf-8") for name in names if "/." not in f"/{name}"}


def make_stub(files: dict[str, str]) -> str:
    """Each line of `files` is quoted by itself, so that Transformers' search for imports matches none of them."""
    parts = [_MARK, _LICENCE, Path(bootstrap.__file__).read_text(encoding="utf-8"), "\n\nFILES = {\n"]
    for name, text in files.items():
        lines = (f"        {line!a}\n" for line in text.splitlines(keepends=True) or [""])
        parts += [f"    {name!a}: (\n", *lines, "    ),\n"]
    return "".join([*parts, "}\n", _ENDING, LATER_CLASSES])


def is_standalone(stub: Path) -> bool:
    if not stub.is_file():
        return False
    with stub.open(encoding="utf-8", errors="replace") as file:
        return file.readline() == _MARK


def runs_from_copy() -> bool:
    """Whether this package came out of a standalone checkpoint, for want of an installed one."""
    return PACKAGE.parent.name.startswith(bootstrap.COPY_PREFIX)


if runs_from_copy():  # read now: the cache that holds the copy may be cleared before a save
    package_stub()
