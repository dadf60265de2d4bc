"""Looking for a text in what is stored, byte for byte."""


def keys_with(store, text):
    """A dump also has the bytes of what Redis has only marked as deleted."""
    store.redis.config_set("rdbcompression", "no")
    keys = store.redis.scan_iter()
    return {key.decode() for key in keys if text.encode() in key + (store.redis.dump(key) or b"")}


def files_with(folder, text):
    found = set()
    for path in folder.rglob("*"):
        try:
            if text.encode() in path.read_bytes():
                found.add(str(path.relative_to(folder)))
        except OSError:  # It is no file, or has just been removed.
            continue
    return found
