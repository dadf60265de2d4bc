#!lua flags=no-writes
-- Every key of the fleet, as of one moment. One script, since nothing else makes a consistent copy
-- on a server that forbids replication commands.
-- Reply  now_ms; and as raw values, each key's name, its end in milliseconds or -1, and its DUMP
-- include host/own_keys

return reply(function()
  local raw = {}
  for key in pairs(own_keys()) do
    local count, dump = #raw, call("DUMP", key)
    if dump then
      raw[count + 1], raw[count + 2], raw[count + 3] = key, call("PEXPIRETIME", key), dump
    end
  end
  return { now_ms = now_ms }, raw
end)
