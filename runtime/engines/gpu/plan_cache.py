"""Files in the user's cache folder that belong to one device. Any may be deleted, and none is trusted."""

import hashlib
import json
from contextlib import suppress

import platformdirs

from foretree.runtime.bundle.files import replacing

DIGEST = 32  # bytes


class CacheEntry:
    """`name` tells entries apart. `conditions` are what it was made under: if they change, it is replaced."""

    def __init__(self, kind: str, name: object, conditions: object) -> None:
        self.path = platformdirs.user_cache_path("foretree") / kind / _hash(name).hexdigest()[:32]
        self._seal = _hash([name, conditions])

    def read(self) -> memoryview | None:
        try:
            stored = memoryview(self.path.read_bytes())
        except OSError:
            return None
        return stored[:-DIGEST] if stored[-DIGEST:] == self._digest(stored[:-DIGEST]) else None

    def write(self, content: memoryview) -> None:
        """With no writable folder, or a full disk, the entry is simply not kept."""
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.path) as partial, partial.open("wb") as file:
                file.write(content)
                file.write(self._digest(content))

    def _digest(self, content: memoryview) -> bytes:
        digest = self._seal.copy()
        digest.update(content)
        return digest.digest()


def _hash(value: object) -> "hashlib._Hash":
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode())
