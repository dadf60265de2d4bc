-- `make lint` checks each script with its includes expanded.
std = "lua51+redis"
read_globals = { "KEY" } -- Each KEY.NAME is replaced by its text before Redis gets it.
stds.redis = { read_globals = { "ARGV", "KEYS", "bit", "cjson", "cmsgpack", "redis", "struct" } }
-- Redis gives a script none of these.
not_globals = { "debug", "dofile", "io", "loadfile", "module", "os", "package", "print", "require" }
ignore = { "212/RQ_PREFIX" } -- Every script is handed it, and not all need it.
max_line_length = false -- The layout is left to StyLua.
