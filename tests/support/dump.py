"""Looking at what is stored, byte for byte."""


def count_writes(store):
    """Of keys. Redis also counts each script that it was given to keep."""
    info = store.redis.info("all")
    loads = info.get("cmdstat_function|load", {}).get("calls", 0)
    return info["rdb_changes_since_last_save"] - loads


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
