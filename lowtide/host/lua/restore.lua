#!lua
-- Replace the fleet's keys by those of a backup, and declare the setback, in one step.
-- Request  by, cause; the raw values of host/dump
-- replica awaited
-- include host/access
-- include host/own_keys
-- include jobs/running/setback

local FIRST = 4 -- of the raw values in ARGV

return reply(function()
  -- Nothing is rolled back, so this first tries whether this user and version can load a key.
  call("RESTORE", KEY.SCRATCH, 0, ARGV[FIRST + 2], "REPLACE")

  local mergers = access.mergers()
  for key in pairs(own_keys()) do
    if not mergers[key] then call("UNLINK", key) end
  end
  for i = FIRST, #ARGV, 3 do
    local merge, ends_ms = mergers[ARGV[i]], ARGV[i + 1] == "-1" and "0" or ARGV[i + 1]
    call("RESTORE", merge and KEY.SCRATCH or ARGV[i], ends_ms, ARGV[i + 2], "ABSTTL")
    if merge then
      merge()
      call("UNLINK", KEY.SCRATCH)
    end
  end
  setback.declare(request.by, request.cause)
  return true
end)
