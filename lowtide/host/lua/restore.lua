#!lua
-- Replace the fleet's keys by those of a backup, and declare the setback, in one step.
-- Request  by, cause; the raw values of host/dump
-- replica awaited
-- include host/own_keys
-- include jobs/running/setback

local FIRST = 4 -- of the raw values in ARGV

return reply(function()
  -- Nothing is rolled back, so this first tries whether this user and version can load a key.
  call("RESTORE", KEY.SCRATCH, 0, ARGV[FIRST + 2], "REPLACE")

  -- A token that was taken away since must not come back.
  local has_tokens = call("EXISTS", KEY.FILE_TOKENS, KEY.TOKENS) > 0
  local stays =
    { [KEY.TOKENS] = has_tokens, [KEY.TOKEN_IDS] = has_tokens, [KEY.FILE_TOKENS] = has_tokens }
  for key in pairs(own_keys()) do
    if not stays[key] then call("UNLINK", key) end
  end
  for i = FIRST, #ARGV, 3 do
    local ends_ms = ARGV[i + 1] == "-1" and "0" or ARGV[i + 1]
    if not stays[ARGV[i]] then call("RESTORE", ARGV[i], ends_ms, ARGV[i + 2], "ABSTTL") end
  end
  setback.declare(request.by, request.cause)
  return true
end)
